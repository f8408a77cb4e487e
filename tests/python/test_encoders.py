import numpy as np
import pytest
from helpers import assert_same, assert_same_tensor

import fpjit


def squared_error(x, spec, **options):
    return np.mean(np.square(fpjit.dequantize(fpjit.quantize(x, spec, **options)) - x))


@pytest.fixture
def layer(normal):
    """Weights, and inputs whose columns are related and of unlike sizes."""
    return normal(48, 160), normal(2000, 160) @ (normal(160, 160) * np.exp(normal(160, 1))) / 20


def output_error(q, w, x):
    return np.mean(np.square(x @ (fpjit.dequantize(q) - w).T))


def gptq(w, moments, scales, spec):
    """As its paper has it, with the inverse's factor, and columns by falling energy."""
    w, order = w.astype(np.float64), np.argsort(-np.diag(moments))
    damped = moments + 0.01 * np.mean(np.diag(moments)) * np.eye(len(moments))
    upper = np.linalg.cholesky(np.linalg.inv(damped[order][:, order])).T
    for step, column in enumerate(order):
        rounded = fpjit.simulate(w[:, column] / scales[:, column], spec) * scales[:, column]
        w[:, order[step:]] -= np.outer(
            w[:, column] - rounded, upper[step, step:] / upper[step, step]
        )
    return w


def test_nvfp4_loses_a_quarter_less_on_normal_data(normal):
    x = normal(1024, 1024)
    assert squared_error(x, "nvfp4:rule=mse") <= 6.7e-3 < 8.9e-3 < squared_error(x, "nvfp4")


def test_the_search_is_the_manuals(normal):
    x, weights = normal(64, 32), np.exp(normal(32))
    low, high = 1 - 1.25 / 7, 1 + 2.5 / 8
    peaks = np.float32([7, *(7 * (low + (high - low) * np.arange(16) / 15))])
    scales = (np.abs(x).max(1) / peaks[:, None]).astype(np.float16).astype(np.float32)[..., None]
    costs = (np.square(np.rint(x / scales).clip(-8, 7) * scales - x) * weights).sum(-1)
    q = fpjit.quantize(x, "int4:block=32,scale=f16,rule=mse", importance=weights)
    assert_same(np.float32(q.scales), scales[costs.argmin(0), np.arange(64)])


@pytest.mark.parametrize(
    ("plain", "searched"),
    [
        ("mxfp4", "mxfp4:rule=mse"),
        ("uint3:block=row,rule=minmax", "uint3:block=row,rule=mse"),
        ("int8:block=32,scale=f16", "int8:block=32,scale=f16,rule=mse"),
    ],
)
def test_no_block_does_worse_and_the_bytes_are_as_many(normal, plain, searched):
    x = normal(64, 32) ** 3
    errors = [np.square(fpjit.simulate(x, spec) - x).sum(1) for spec in (plain, searched)]
    assert (errors[1] <= errors[0] * (1 + 1e-6)).all() and errors[1].sum() < errors[0].sum()
    assert fpjit.quantize(x, plain).nbytes == fpjit.quantize(x, searched).nbytes


@pytest.mark.parametrize(
    ("text", "has_zeros"),
    [
        ("uint4:block=32,rule=mse", True),
        ("uint4:block=32,rule=mse,zeros=no", False),
        ("int4:block=32,rule=mse", False),
        ("int4:block=32,rule=mse,zeros=yes", True),
    ],
)
def test_spellings(text, has_zeros):
    assert (str(fpjit.Spec(text)), fpjit.Spec(text).has_zeros) == (text, has_zeros)


def test_an_importance_broadcasts_and_only_its_ratios_count(normal):
    x, weights = normal(3, 4, 32), np.exp(2 * normal(3, 1, 32))
    whole = fpjit.simulate(x, "mxfp4:rule=mse", importance=np.broadcast_to(weights, x.shape))
    assert_same(fpjit.simulate(x, "mxfp4:rule=mse", importance=weights), whole)
    assert_same(fpjit.simulate(x, "mxfp4:rule=mse", importance=weights * np.float64(2**200)), whole)
    assert_same(fpjit.simulate(x[0], "mxfp4:rule=mse", importance=weights[0, 0].tolist()), whole[0])
    assert not np.array_equal(fpjit.simulate(x, "mxfp4:rule=mse"), whole)


@pytest.mark.parametrize(
    ("spec", "importance", "saying"),
    [
        ("nvfp4", np.ones(32), "nothing is searched for"),
        ("q4_0", np.ones(32), "nothing is searched for"),
        ("nvfp4:rule=mse", np.ones(4), r"shape \(4,\), which does not fit \(4, 32\)"),
        ("nvfp4:rule=mse", -np.ones(32), "not negative"),
        ("nvfp4:rule=mse", np.full(32, np.nan), "must be finite"),
        ("nvfp4:rule=mse,peak=(6,4)", None, "takes no list"),
        ("mxfp4:rule=mse,tensor_scale=yes", None, "a scale that has a mantissa"),
    ],
)
def test_refusals(normal, spec, importance, saying):
    with pytest.raises(ValueError, match=saying):
        fpjit.quantize(normal(4, 32), spec, importance=importance)


def test_feedback_is_gptq(layer):
    w, x = layer
    moments = np.float64(x.T @ x)
    q = fpjit.quantize(w, "int4:block=32", feedback=fpjit.Feedback(moments))
    expected = gptq(w, moments, np.repeat(q.scales, 32, 1), "int4")
    # A near tie that goes the other way changes the rest of its row.
    assert np.isclose(fpjit.dequantize(q), expected, atol=1e-5).all(1).mean() > 0.9


@pytest.mark.parametrize(
    "spec",
    [
        *("nvfp4:rule=mse", "uint4:block=row,rule=mse", "int4:block=32,rotate=32", "bf16"),
        *("e2m1:block=16,round=stochastic", "q4_0", "q4_k", "q8_0", "lut_b", "mx9", "razer"),
    ],
)
def test_feedback_helps_any_format(layer, spec):
    w, x = layer
    fed = fpjit.quantize(w, spec, feedback=fpjit.Feedback(x.T @ x), seed=1)
    assert output_error(fed, w, x) < 0.6 * output_error(fpjit.quantize(w, spec, seed=1), w, x)


def test_a_wide_written_code_is_taken_some_rows_at_a_time(normal):
    w, x = normal(2200, 128), normal(300, 128)
    whole = fpjit.quantize(w, "mx9", feedback=(feedback := fpjit.Feedback(x.T @ x)))
    last = fpjit.quantize(w[2000:], "mx9", feedback=feedback)
    assert_same(fpjit.dequantize(whole)[2000:], fpjit.dequantize(last))


def test_singular_moments_and_unused_experts_give_sound_codes(layer, normal):
    (w, x), spec = layer, "int4:block=32"
    x[:, 7], few = 0, x[:3]
    stack = np.stack([x.T @ x, few.T @ few, np.zeros((160, 160))])
    q = fpjit.quantize(np.stack([w, w, w]), spec, feedback=fpjit.Feedback(stack))
    assert_same_tensor(q[0], fpjit.quantize(w, spec, feedback=fpjit.Feedback(stack[0])))
    assert_same(fpjit.dequantize(q[0])[:, 7], fpjit.simulate(w, spec)[:, 7])
    assert np.mean(np.square(fpjit.dequantize(q[1]) - w)) < 1.5 * squared_error(w, spec)
    assert_same_tensor(q[2], fpjit.quantize(w, spec))


def test_a_nan_spoils_only_its_own_block(layer):
    w, x = layer
    w[3, 40] = np.nan
    values = fpjit.dequantize(fpjit.quantize(w, "mxfp8", feedback=fpjit.Feedback(x.T @ x)))
    assert np.isnan(values[3, 32:64]).all() and np.isnan(values).sum() == 32


def test_bad_feedback(normal):
    for moments, saying in (
        (normal(3, 4), "must be a square matrix"),
        (np.full((4, 4), np.inf), "a NaN or an infinity"),
        (np.eye(5), r"of the shape \(N, 5\), not \(2, 4\)"),
        (np.stack([np.eye(4)] * 2), r"of the shape \(2, N, 4\)"),
        (-np.eye(4), "far from positive definite"),
    ):
        with pytest.raises(ValueError, match=saying):
            fpjit.quantize(normal(2, 4), "int4", feedback=fpjit.Feedback(moments))
    with pytest.raises(TypeError, match=r"must be an fpjit\.Feedback"):
        fpjit.quantize(normal(2, 4), "int4", feedback=np.eye(4))


def test_a_table_for_normal_data_is_lloyd_and_maxs(normal):
    """With 0 among its 16 values, it lies between their optima for 15 and for 16."""
    x = normal(512, 1024)
    spec = fpjit.fit_table(x, "int4")
    assert 0 in spec.values and 0.0094 < squared_error(x, spec) < 0.0107


@pytest.mark.parametrize("like", ["nf4", "nvfp4:rule=mse", "mxfp4", "int3:block=32,rotate=32"])
def test_a_fitted_table_beats_the_elements_that_it_replaces(normal, like):
    x = normal(128, 256) ** 3
    spec = fpjit.fit_table(x, like)
    assert spec.bits_per_value == fpjit.Spec(like).bits_per_value
    assert squared_error(x, spec) < squared_error(x, like)


def test_a_fit_follows_importance_and_takes_a_checkpoint(normal, tmp_path):
    tensors = {"a.fc1.weight": normal(64, 64), "a.fc2.weight": normal(64, 64) ** 3}
    weights = {"a.fc1.weight": np.ones(64), "a.fc2.weight": np.zeros(64)}
    assert fpjit.fit_table(tensors, importance=weights) == fpjit.fit_table(tensors["a.fc1.weight"])
    fpjit.save(path := tmp_path / "m.safetensors", tensors | {"a.norm.weight": 99 * normal(64)})
    assert fpjit.fit_table(path) == fpjit.fit_table(tensors)
    with pytest.raises(ValueError, match=r"must name just the tensors, unlike with 'a\.fc2"):
        fpjit.fit_table(tensors, importance={"a.fc1.weight": np.ones(64)})
