import tracemalloc

import numpy as np
import pytest
from numpy.testing import assert_allclose

from jaxossl import theory
from jaxossl.errors import InputError
from jaxossl.theory import chunks
from tests.theory import oracles

WEIGHTS = oracles.random_weights(np.random.default_rng(0), classes=11)
IMAGES = np.random.default_rng(1).integers(0, 256, (7, *oracles.SHAPE), np.uint8)


def test_float32_table_matches_the_oracles_however_it_is_chunked(tmp_path, monkeypatch):
    table = theory.sample_table(*oracles.network(WEIGHTS), IMAGES, head_weights=WEIGHTS[1])
    assert list(table)[:5] == [
        "jacobian_norm", "confidence_gradient_norm", "margin", "local_beta", "perturbation_variance"
    ]  # fmt: skip
    logits, features = oracles.network(WEIGHTS, np)
    deltas = 0.01 * np.random.default_rng(0).normal(size=(8, *oracles.SHAPE))
    for i, x in enumerate(IMAGES / 255):
        rows, moved = oracles.finite_differences(logits, x), x[[0, 0, 1]][:, [0, 0]]
        slope = oracles.finite_differences(lambda x: oracles.confidence(logits(x)), x)
        margins = [oracles.margin(logits(view)) for view in (x, moved)]
        expected = {
            "jacobian_norm": np.linalg.norm(rows, 2),
            "confidence_gradient_norm": np.linalg.norm(slope),
            "margin": margins[0],
            "local_beta": oracles.widest_pair(rows),
            "perturbation_variance": np.var([oracles.confidence(logits(x + d)) for d in deltas]),
            "lemma1_bound": 10 * oracles.widest_pair(rows) * np.exp(-margins[0]),
            "proposition1_valid": logits(x).argmax() == logits(moved).argmax(),
        }
        if expected["proposition1_valid"]:
            reach = oracles.widest_pair(WEIGHTS[1].T) * np.linalg.norm(
                features(x) - features(moved)
            )
            expected["proposition1_bound"] = 10 * reach * np.exp(-min(margins))
        assert_allclose([table[name][i] for name in expected], list(expected.values()), rtol=1e-3)
    for name in ("lemma1", "theorem1", "proposition1"):
        assert table[f"{name}_valid"].any()
        oracles.assert_holds([table[f"{name}_{part}"] for part in ("value", "bound", "valid")])

    monkeypatch.setattr(chunks, "CPU_PIXELS", 1)  # 11 classes then take two blocks of 6 rows
    np.save(tmp_path / "images.npy", IMAGES[::-1])
    mapped = np.load(tmp_path / "images.npy", mmap_mode="r")
    chunked = theory.sample_table(
        *oracles.network(WEIGHTS), mapped, head_weights=WEIGHTS[1], chunk_size=3
    )
    assert len(chunked) == 14
    for name, column in table.items():
        assert_allclose(chunked[name][::-1], column, rtol=1e-3)


def test_float32_memory_does_not_grow_with_the_number_of_images():
    run = chunks.compile_summary(
        lambda x: x.mean(axis=(-3, -2)), (16, 16, 3), lambda x, f, rows: {"sum": rows.sum((1, 2))}
    )

    def peak(count):
        tracemalloc.start()
        run(np.broadcast_to(np.uint8(7), (count, 16, 16, 3)))
        highest = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return highest

    assert peak(10_000) - peak(1_000) < 9_000 * 200  # bytes; an image is 768, its Jacobian 9,216


def test_float32_compiled_jacobians_keep_their_order_over_many_chunks():
    images = np.random.default_rng(0).random((131, *oracles.SHAPE))
    run = theory.compile_jacobians(oracles.network(WEIGHTS)[0], oracles.SHAPE, chunk_size=2)
    logits = oracles.network(WEIGHTS, np)[0]
    expected = [oracles.finite_differences(logits, x).reshape(11, *x.shape) for x in images]
    assert_allclose(run(images), expected, atol=1e-4)


def test_chunks_shrink_for_large_images_and_many_classes():
    small, usual, large = (chunks.pass_budget((side, side, 3)) for side in (8, 32, 224))
    assert chunks.plan(small, 10)[0] > chunks.plan(usual, 10)[0]
    assert chunks.plan(large, 1000) == (1, 8)


@pytest.mark.parametrize(
    ("images", "head", "message"),
    [
        (IMAGES / 255, None, "uint8"),
        (IMAGES[0], None, "height, width"),
        (IMAGES[:0], None, "one image or more"),
        (IMAGES, WEIGHTS[1].T, r"shape \(5, 11\)"),
    ],
)
def test_bad_input_is_refused(images, head, message):
    with pytest.raises(InputError, match=message):
        theory.sample_table(*oracles.network(WEIGHTS), images, head_weights=head)
