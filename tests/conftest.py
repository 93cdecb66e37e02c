import os
import signal
import tempfile
from pathlib import Path

import hypothesis
import pytest

os.environ.setdefault("JAX_PLATFORMS", "cpu")
# Idle BLAS threads spin, which starves the other test workers.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
os.environ.setdefault("OMP_NUM_THREADS", "1")
# Tests never touch the user's cache. Workers and subprocesses inherit this one.
if "JAXOSSL_TEST_CACHE" not in os.environ:
    _cache = tempfile.TemporaryDirectory(prefix="jaxossl-tests-")
    os.environ["JAXOSSL_TEST_CACHE"] = _cache.name
os.environ["JAXOSSL_CACHE"] = os.environ["JAXOSSL_TEST_CACHE"]

# A shell starts background jobs with Ctrl-C ignored, and some tests send it.
signal.signal(signal.SIGINT, signal.default_int_handler)

hypothesis.settings.register_profile(
    "seeded", derandomize=True, deadline=None, max_examples=25, database=None
)
hypothesis.settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def compilation_cache():
    from jaxossl import process  # after the environment above is set

    with process.tuned():
        yield


@pytest.fixture(scope="session")
def real_data():
    """The folder of real data packs, which are not part of the project."""
    default = Path(__file__).parents[2] / "shared" / "data"
    folder = Path(os.environ.get("JAXOSSL_TEST_DATA", default))
    if not folder.is_dir():
        pytest.skip("needs real data: set JAXOSSL_TEST_DATA to the folder that holds it")
    return folder
