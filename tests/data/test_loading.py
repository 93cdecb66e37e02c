import os
import shutil
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from jaxossl.data import ImageFormat, arrays, decoding, loading, open_source
from jaxossl.errors import InputError

FORMAT = ImageFormat(4, 3)


@pytest.fixture
def pool(tmp_path, save, monkeypatch):
    """Ten files, of which 3 is cut short and 6 is no image, and a cache that takes any set."""
    for number in range(10):
        file = save(f"pool/{'ab'[number // 5]}/{number}.png", number)
        if number in (3, 6):
            file.write_bytes(file.read_bytes()[: {3: 45, 6: 0}[number]])
    monkeypatch.setenv("JAXOSSL_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(loading, "UNCACHED_FILES", 0)
    return tmp_path / "pool"


@pytest.fixture
def decoded(monkeypatch):
    """The files that were decoded with success."""
    files, read = [], decoding.read
    monkeypatch.setattr(decoding, "read", lambda file, **_: (read(file), files.append(file))[0])
    return files


def load(folder):
    return open_source(folder, labeled=True).load(FORMAT)


@pytest.mark.parametrize("cached", [False, True])
def test_damaged_images_are_skipped_and_listed(pool, monkeypatch, cached):
    monkeypatch.setattr(loading, "UNCACHED_FILES", 0 if cached else 10)
    for _ in range(2):
        loaded = load(pool)
        good = [0, 1, 2, 4, 5, 7, 8, 9]
        assert isinstance(loaded.images, np.memmap) == cached
        assert loaded.images[:, 0, 0, 0].tolist() == loaded.kept.tolist() == good
        assert [int(path[-5]) for path in loaded.paths] == good and loaded.files == loaded.paths
        assert "".join(loaded.labels) == "aaaabbbb"
        assert [(path[-5], bool(why)) for path, why in loaded.skipped] == [("3", True), ("6", True)]


def test_batches_stream_what_load_gives_and_write_no_cache(pool, tmp_path):
    parts = list(open_source(pool, labeled=True).batches(FORMAT, 3))
    assert [len(part) for part in parts] == [3, 2, 2, 1]
    assert not (tmp_path / "cache").exists()
    whole = load(pool)
    np.testing.assert_array_equal(np.concatenate([part.images for part in parts]), whole.images)
    for field in ("paths", "labels", "skipped", "kept"):
        assert [x for part in parts for x in getattr(part, field)] == list(getattr(whole, field))


def test_files_are_decoded_once_even_when_two_ask_at_once(pool, decoded):
    with ThreadPoolExecutor(2) as threads:
        first, second = threads.map(load, [pool, pool])
    assert first.digest() == second.digest() == load(pool).digest()
    assert len(decoded) == 8


def test_an_edit_is_noticed_even_with_the_old_date(pool, save):
    load(pool)
    before = (pool / "a/1.png").stat()
    os.utime(save("pool/a/1.png", 2), ns=(before.st_atime_ns, before.st_mtime_ns))
    assert load(pool).images[1, 0, 0, 0] == 2


def test_a_passing_read_error_is_not_remembered(pool, monkeypatch):
    def fail(file, **_):
        raise OSError(5, "Input/output error")

    with monkeypatch.context() as patch:
        patch.setattr(decoding, "read", fail)
        assert len(load(pool).skipped) == 10
    assert len(load(pool).skipped) == 2


def test_the_digest_follows_pixels_and_labels_but_not_paths(pool, tmp_path, save):
    digest = load(pool).digest()
    moved = shutil.copytree(pool, tmp_path / "moved")
    assert load(moved).digest() == digest
    (moved / "b").rename(moved / "c")
    assert load(moved).digest() != digest
    save("pool/a/0.png", 99)
    assert load(pool).digest() != digest


def test_a_damaged_cache_of_hashes_is_named(pool, tmp_path):
    source = open_source(pool, labeled=False)
    assert len(set(source.content_keys())) == 10
    (tmp_path / "cache/images/hashes.sqlite").write_bytes(b"x" * 5000)
    with pytest.raises(InputError, match=r"hashes\.sqlite.*delete it"):
        source.content_keys()


def test_a_full_disk_is_reported_before_decoding(pool, monkeypatch, decoded):
    usage = shutil.disk_usage(pool)._replace(free=10)
    monkeypatch.setattr(shutil, "disk_usage", lambda folder: usage)
    with pytest.raises(InputError, match="JAXOSSL_CACHE"):
        load(pool)
    assert decoded == []


@pytest.mark.parametrize("write", [np.savez, np.savez_compressed])
@pytest.mark.parametrize("order", ["C", "F"])
def test_a_large_npz_is_mapped_and_reads_as_numpy_reads_it(tmp_path, monkeypatch, write, order):
    monkeypatch.setattr(arrays, "IN_MEMORY_BYTES", 100)
    pixels = np.random.default_rng(0).integers(256, size=(9, 4, 4, 3), dtype=np.uint8)
    write(tmp_path / "set.npz", labels=np.arange(9), images=np.array(pixels, order=order))
    source = open_source(tmp_path / "set.npz", labeled=True)
    assert isinstance(source.stores[0].array, np.memmap)
    np.testing.assert_array_equal(source.select([8, 2]).load(FORMAT).images, pixels[[8, 2]])


def test_an_array_in_the_format_is_not_copied():
    pixels = np.zeros((3, *FORMAT.shape), np.uint8)
    loaded = open_source(pixels, labeled=False).load(FORMAT).images
    assert np.shares_memory(loaded, pixels) and not loaded.flags.writeable


def run(script, *arguments):
    command = [sys.executable, "-c", f"from jaxossl.data import *\nimport sys\n{script}"]
    return subprocess.run([*command, *map(str, arguments)], capture_output=True, text=True)


@pytest.mark.slow
def test_a_kill_while_decoding_leaves_nothing_wrong_behind(pool, tmp_path):
    script = """
import os
from jaxossl.data import decoding, loading
loading.UNCACHED_FILES = 0
read = decoding.read
decoding.read = lambda file, **_: os.kill(os.getpid(), 9) if file.endswith("8.png") else read(file)
open_source(sys.argv[1], True).load(ImageFormat(4, 3))
"""
    assert run(script, pool).returncode == -signal.SIGKILL
    assert len(list(tmp_path.rglob(".partial-*"))) == 1
    assert load(pool).images[:, 0, 0, 0].tolist() == [0, 1, 2, 4, 5, 7, 8, 9]
    assert list(tmp_path.rglob(".partial-*")) == []


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_loading_and_hashing_a_large_npz_takes_far_less_memory_than_its_size(tmp_path, monkeypatch):
    monkeypatch.setenv("JAXOSSL_CACHE", str(tmp_path))
    np.savez(tmp_path / "big.npz", images=np.broadcast_to(np.uint8(7), (200_000, 32, 32, 3)))
    script = """
peak = lambda: int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0]) * 1024
before = peak()
loaded = open_source(sys.argv[1], False).load(ImageFormat(32, 3))
loaded.digest()
print((peak() - before) / loaded.images.nbytes)
"""
    assert float(run(script, tmp_path / "big.npz").stdout) < 0.4
    shutil.rmtree(tmp_path)  # over a gigabyte, and pytest keeps old folders
