import csv
import json
import multiprocessing
import pickle
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from dataclasses import astuple
from itertools import product
from xml.etree import ElementTree

import ml_dtypes
import numpy as np
import pytest
import torch
from distributed import Client, LocalCluster
from safetensors.numpy import save_file
from test_gpu import GpuArray
from transformers.pytorch_utils import Conv1D

import fpjit
from fpjit import _sweep_jobs

SPECS = [
    "e4m3",
    "int4",
    "mxfp4",
    "mxfp6:rule=fit",
    "nvfp4",
    "nvfp4:peak=(6,4)",
    "nf4",
    "uint3:block=24,rule=minmax",
    "int8:block=row",
    "e5m2:block=col",
    "e3m1:bias=5,block=8x8,scale=f16",
    "e4m3:block=tensor",
    "mxfp4:rotate=32",
    "mxfp4:round=stochastic",
    "ue4m4",
]
FEW = ["mxfp4", "int5:block=32", "mxfp8"]


def heavy_tailed(*shape):
    return np.random.default_rng(2).standard_t(3, shape).astype(np.float32)


def stored_bytes(q):
    planes = (q.codes, q.scale_codes, q.zeros, q.tensor_scale)
    return sum(plane.nbytes for plane in planes if plane is not None)


def expected_figures(arrays, spec):
    """All but the clipped share, from simulate and NumPy in f64."""
    arrays = [x if x.dtype == np.float64 else x.astype(np.float32) for x in arrays]
    x = np.concatenate([x.ravel() for x in arrays]).astype(np.float64)
    y = np.concatenate([fpjit.simulate(x, spec, seed=7).ravel() for x in arrays]).astype(np.float64)
    error = np.abs(x - y)
    expected = {
        "bits_per_value": 8
        * sum(stored_bytes(fpjit.quantize(x, spec, seed=7)) for x in arrays)
        / x.size,
        "sqnr_db": 10 * np.log10(np.sum(x**2) / np.sum(error**2)),
        "mean_error": error.mean(),
        "rms_error": np.sqrt(np.mean(error**2)),
        "largest_error": error.max(),
    }
    if "rotate" not in str(spec):
        expected["flushed"] = np.mean((y == 0) & (x != 0))
    return expected


def assert_agrees(found, arrays):
    expected = expected_figures(arrays, found.spec)
    assert {key: getattr(found, key) for key in expected} == pytest.approx(expected, rel=2e-7), (
        found
    )


def assert_alike(first, second):
    assert [f.spec for f in first.candidates] == [f.spec for f in second.candidates]
    assert list(first.tensors) == list(second.tensors) and first.left_out == second.left_out
    for name in first.tensors:
        for a, b in zip(first.tensors[name], second.tensors[name], strict=True):
            assert astuple(a)[1:] == pytest.approx(astuple(b)[1:], rel=1e-12)


@pytest.fixture
def model():
    return {"big": heavy_tailed(3, 50, 96), "thin": 0.01 * heavy_tailed(32), "ids": np.arange(5)}


def test_figures_agree_with_simulate_and_numpy(model):
    result = fpjit.sweep(model, SPECS, also="thin", seed=7)
    assert {f.spec for f in result.candidates} == set(map(fpjit.Spec, SPECS))
    assert result.left_out == {"ids": "it is I64, not real numbers"}
    for total in result.candidates:
        assert_agrees(total, [model["big"], model["thin"]])
    for name, rows in result.tensors.items():
        for row in rows:
            assert_agrees(row, [model[name]])


@pytest.mark.parametrize("dtype", [np.float64, np.float16, ml_dtypes.bfloat16, ">f4"])
def test_any_source_type_and_layout(dtype):
    x = heavy_tailed(70, 90).astype(dtype)
    for view in (x, x.T, x[::2, ::-3]):
        for found in fpjit.sweep(view, FEW).candidates:
            assert_agrees(found, [view])


def test_a_tensor_large_enough_for_threads():
    x = heavy_tailed(300, 1001)
    assert_agrees(fpjit.sweep(x, "nvfp4").candidates[0], [x])


def test_lists_modules_and_quantized_tensors():
    layer = torch.nn.Linear(64, 8)
    arrays = {name: value.numpy() for name, value in layer.state_dict().items()}
    assert_alike(fpjit.sweep(layer, FEW), fpjit.sweep(arrays, FEW))
    assert list(fpjit.sweep([layer.weight, layer.bias], FEW).tensors) == ["0", "1"]
    q = fpjit.quantize(arrays["weight"], "mxfp8")
    assert_alike(fpjit.sweep(q.T, FEW), fpjit.sweep(fpjit.dequantize(q).T, FEW))


def test_a_gpu_finds_the_same(model):
    specs = ["mxfp4:rotate=32", "nvfp4", "uint3:block=24,rule=minmax"]
    assert_alike(fpjit.sweep(GpuArray(model["big"]), specs), fpjit.sweep(model["big"], specs))


@pytest.mark.parametrize(
    ("spec", "values", "clipped", "flushed"),
    [
        ("e2m1", [6, 7, 7.001, -7.001, 100, 0.25, -0.1, 0.26, 0], 3, 2),
        ("int4", [7.5, 7.6, -8.5, -8.6, 0.5, 0.6], 2, 1),
        ("uint4", [-0.4, -0.6, 15.6, 3], 2, 2),
        ("table:values=(-1,1,2)", [2.4, 2.6, -1.9, -2.1, 0.01], 2, 0),
        ("mxfp4", [7.5 * 64, 6.9 * 64, 1, 64], 1, 1),
        ("uint2:block=row,rule=minmax", [-1, 2, 0.4, 1], 0, 1),
        ("int8:block=row,scale=f16", [1.0003, -0.5, 1e-4], 0, 1),
        ("int4:rotate=4", [5, 5, 5, 5.1], 1, 3),
    ],
)
def test_clipped_and_flushed_shares(spec, values, clipped, flushed):
    (found,) = fpjit.sweep(np.float32(values), spec).candidates
    assert (found.clipped, found.flushed) == (clipped / len(values), flushed / len(values))


def test_nan_is_named_and_spoils_no_total(model):
    spoilt = model | {"bad": np.float32([[1, np.nan], [np.inf, 2]])}
    result = fpjit.sweep(spoilt, FEW)
    assert result.left_out["bad"] == "2 of its values are NaN or infinite"
    assert result.candidates == fpjit.sweep(model, FEW).candidates
    assert "bad" not in result.plan(6) and "left out 'bad'" in str(result)
    alone = fpjit.sweep(spoilt, FEW, tensors="bad")
    assert alone.front == [] and "No tensor is finite" in str(alone)
    ElementTree.fromstring(alone.plot().svg)


def test_overflow_is_an_infinite_error_and_no_error_an_infinite_sqnr():
    result = fpjit.sweep(np.float32([1, 2**20]), ["e5m2", "e4m3:overflow=ieee", "bf16"])
    assert [f.sqnr_db for f in result.candidates] == [-np.inf, -np.inf, np.inf]
    assert [f.clipped for f in result.candidates] == [0.5, 0.5, 0]
    assert [str(f.spec) for f in result.front] == ["bf16"]
    assert "not drawn: 2" in result.plot().svg
    with pytest.raises(ValueError, match="too small: the cheapest plan takes 16"):
        result.plan(8)


def test_a_rotation_keeps_what_it_cannot_divide():
    result = fpjit.sweep({"odd": heavy_tailed(5), "even": heavy_tailed(32)}, "mxfp4:rotate=32")
    assert (result.tensors["odd"][0].bits_per_value, result.tensors["odd"][0].rms_error) == (32, 0)
    assert result.candidates[0].bits_per_value == pytest.approx(8 * (20 + 17) / 37)
    assert list(result.plan(9)) == ["even"]


def test_the_front_is_exactly_what_nothing_beats(model):
    result = fpjit.sweep(model, SPECS, seed=7)
    points = {f.spec: (f.bits_per_value, f.rms_error) for f in result.candidates}
    unbeaten = {
        spec
        for spec, point in points.items()
        if not any(p != point and p[0] <= point[0] and p[1] <= point[1] for p in points.values())
    }
    assert {f.spec for f in result.front} == unbeaten and 3 < len(unbeaten) < len(points)


def test_a_plan_keeps_its_budget_and_comes_near_the_best():
    model = {str(i): 2.0**-i * heavy_tailed(4 + i, 64) for i in range(5)}
    result = fpjit.sweep(model, [f"int{bits}:block=32" for bits in range(3, 9)])
    values = sum(x.size for x in model.values())
    costs = [
        {f.spec: np.array([f.bits_per_value, f.rms_error**2]) * model[name].size for f in rows}
        for name, rows in result.tensors.items()
    ]
    every = np.array([sum(choice) for choice in product(*(c.values() for c in costs))])
    for budget in (4, 4.7, 5.5, 6.2, 7.9, 9, 1e9):
        bits, noise = sum(
            c[spec] for c, spec in zip(costs, result.plan(budget).values(), strict=True)
        )
        assert bits <= budget * values
        assert noise <= 1.25 * every[every[:, 0] <= budget * values, 1].min()
        single = min(f.rms_error for f in result.candidates if f.bits_per_value <= budget)
        assert noise <= values * single**2 * (1 + 1e-9)


def listed(**ranges):
    request = {name: fpjit._sweep.spell_axis(name, given) for name, given in ranges.items()}
    sweep = fpjit._sweep_c.Request(arrays={"x": np.ones(1)}, axes=request, seed=1)
    return set(map(fpjit.Spec, fpjit._sweep_c.Measurement(sweep).candidates()))


@pytest.mark.parametrize(
    ("ranges", "specs"),
    [
        ({"bits": 4, "block": [None]}, ["e2m1", "e3m0", "int4"]),
        ({"bits": " 3 , 4 ", "kinds": "INT", "block": "none"}, ["int3", "int4"]),
        ({"exponent": 8, "mantissa": range(6, 8), "block": "none"}, ["e8m6", "bf16"]),
        ({"bits": 4, "exponent": 2, "block": "16..32"},
         ["nvfp4", "nvfp4:block=32", "mxfp4", "mxfp4:block=16"]),
        ({"bits": 4, "exponent": 2, "block": 16, "scale": "e4m3", "keys": "tensor_scale=no"},
         ["e2m1:block=16,scale=e4m3"]),
        ({"bits": 5, "mantissa": 1, "bias": [None, -1], "block": "none"}, ["e3m1", "e3m1:bias=-1"]),
        ({"bits": 4, "kinds": ["uint"], "block": [(2, 8), "row"], "scale": [np.float16]},
         ["uint4:block=2x8,scale=f16,rule=minmax", "uint4:block=row,scale=f16,rule=minmax"]),
        ({"bits": 4, "kinds": "int,float", "exponent": 2, "block": 32, "scale": "e8m0",
          "rule": "even,fit"},
         ["mxfp4:rule=even", "mxfp4:rule=fit", "int4:block=32,scale=e8m0,rule=fit"]),
        ({"bits": 4, "kinds": "int", "block": 8, "scale": "(e6m9:bias=20,nan=fn)",
          "rotate": [None, 8]},
         [f"int4:block=8,scale=(e6m9:bias=20,nan=fn){keys}" for keys in ("", ",rotate=8")]),
    ],
)  # fmt: skip
def test_ranges(ranges, specs):
    assert listed(**ranges) == set(map(fpjit.Spec, specs))


def test_the_default_has_over_100_candidates_of_4_to_8_bits():
    assert len(listed()) > 100 and {spec.bits for spec in listed()} == {4, 5, 6, 7, 8}


def test_only_the_default_has_tables_and_searched_scales():
    extras = set(map(fpjit.Spec, ("nf4", "iq4_nl", "nvfp4:rule=mse")))
    assert extras <= listed() and extras.isdisjoint(listed(block=32) | listed(bits=4))


@pytest.mark.parametrize(
    ("options", "saying"),
    [
        ({"bits": "8..4"}, "not a range"),
        ({"bits": "4-8"}, "numbers and ranges"),
        ({"bits": 40}, "from 2 to 32"),
        ({"bits": ""}, "not ''"),
        ({"kinds": "posit"}, "float,int,uint"),
        ({"scale": "e8m0,e9m9"}, "no candidate has the scale 'e9m9'"),
        ({"rule": "flor"}, "no candidate has the rule 'flor'"),
        ({"block": "none", "rule": "fit"}, "none has a block"),
        ({"rotate": 24}, "no candidate has the rotate '24'"),
        ({"bits": 4, "exponent": 5}, "give no candidate"),
        ({"keys": "rund=up"}, "rund"),
        ({"keys": "round=stochastic"}, "needs a seed"),
        ({"specs": []}, "specs is empty"),
        ({"tensors": "*.wieght"}, "'\\*.wieght' matches no tensor"),
        ({"skip": "*"}, "leave no tensor"),
        ({"tensors": "ids"}, "'ids' is left out"),
    ],
)
def test_mistakes_are_named(model, options, saying):
    with pytest.raises(ValueError, match=saying):
        fpjit.sweep(model, **options)


def test_nf4_is_shown_by_its_name(model):
    result = fpjit.sweep(model, ["nf4:block=32", "table:values=(-1,1),block=8"])
    for report in (str(result), result.plot().svg):
        assert "nf4:block=32" in report and "table:values=(-1,1),block=8" in report


def test_patterns_choose_tensors(model):
    assert list(fpjit.sweep(model, FEW, tensors=["b*", "t*"], skip="th?n").tensors) == ["big"]


@pytest.mark.parametrize(
    ("name", "mean", "rms"),
    [
        ("normal", (2 / np.pi) ** 0.5, 1),
        ("uniform", 0.5, 3**-0.5),
        ("laplace", 1, 2**0.5),
        ("lognormal", np.exp(0.5), np.e),
        ("student-t", 1, 2**0.5),
        ("student-t:10", 0.8647, 1.25**0.5),
    ],
)
def test_distributions_have_their_moments(name, mean, rms):
    (found,) = fpjit.sweep(name, "int2:bias=-40").candidates
    assert found.flushed == 1
    assert (found.mean_error, found.rms_error) == pytest.approx((mean, rms), rel=0.015)


def test_the_published_error_of_nvfp4():
    assert 1000 * fpjit.sweep("normal", "nvfp4").candidates[0].rms_error ** 2 == pytest.approx(
        9.0, abs=0.1
    )


def test_saving_and_pickling(model, tmp_path):
    result = fpjit.sweep(model, FEW, also="thin")
    for ending in ("json", "CSV", "svg"):
        result.save(tmp_path / f"out.{ending}", budget=6)
    saved = json.loads((tmp_path / "out.json").read_text())
    assert saved["plan"]["tensors"] == {name: str(spec) for name, spec in result.plan(6).items()}
    with open(tmp_path / "out.CSV", newline="") as file:
        assert sum(row["row"] == "tensor" for row in csv.DictReader(file)) == 2 * len(FEW)
    assert (tmp_path / "out.svg").read_text() == result.plot(budget=6)._repr_svg_()
    assert result._repr_svg_().startswith("<svg")
    assert pickle.loads(pickle.dumps(result.front)) == result.front
    with pytest.raises(ValueError, match="must end in"):
        result.save(tmp_path / "out.txt")
    with pytest.raises(FileNotFoundError):
        result.save(tmp_path / "nowhere" / "out.json")


def test_a_format_is_drawn_over_its_tensor(tmp_path):
    picture = fpjit.plot("mxfp4", heavy_tailed(8, 64), name="<w>")
    texts = list(ElementTree.fromstring(picture._repr_svg_()).itertext())
    assert "<w>" in texts and any("dB SQNR" in text for text in texts)
    picture.save(tmp_path / "w.svg")
    assert (tmp_path / "w.svg").read_text() == picture.svg != fpjit.plot("mxfp4").svg


def spawned():
    return ProcessPoolExecutor(2, multiprocessing.get_context("spawn"))


@pytest.fixture
def small_jobs(monkeypatch):
    monkeypatch.setattr(_sweep_jobs, "JOB_VALUES", 100)
    monkeypatch.setattr(_sweep_jobs, "JOB_CANDIDATES", 2)


def check_executor(executor, model, tmp_path):
    model = model | {"[t]hin": heavy_tailed(7), "bad": np.float32([np.nan])}
    save_file(model, tmp_path / "model.safetensors")
    for source in (model, tmp_path / "model.safetensors", "laplace"):
        alone = fpjit.sweep(source, FEW, also="*")
        assert_alike(fpjit.sweep(source, FEW, also="*", executor=executor), alone)


@pytest.mark.parametrize("start", [ThreadPoolExecutor, spawned])
def test_executors_of_the_standard_library(start, model, tmp_path, small_jobs):
    with start() as executor:
        check_executor(executor, model, tmp_path)


def test_a_dask_cluster(model, tmp_path, small_jobs):
    options = {"n_workers": 2, "threads_per_worker": 1, "dashboard_address": None}
    with LocalCluster(host="127.0.0.1", **options) as cluster, Client(cluster) as client:
        check_executor(client.get_executor(), model, tmp_path)


@pytest.mark.parametrize("executor", [None, ThreadPoolExecutor(1)])
def test_a_modules_layers_say_where_their_inputs_lie(executor, small_jobs):
    torch.manual_seed(1)
    layers = {
        "table": torch.nn.Embedding(40, 32),
        "plain": torch.nn.Linear(32, 32),
        "turned": Conv1D(32, 32),
        "conv": torch.nn.Conv2d(8, 4, 2).to(memory_format=torch.channels_last),
        "up": torch.nn.ConvTranspose1d(32, 32, 2, bias=False),
    }
    weights = {name: layer.weight.detach().numpy() for name, layer in layers.items()}
    matrices = {
        "plain.weight": weights["plain"],
        "turned.weight": weights["turned"].T,
        "conv.weight": weights["conv"].reshape(4, 32),
        "up.weight": weights["up"].reshape(32, 64).T,
    }
    result = fpjit.sweep(torch.nn.ModuleDict(layers), FEW, executor=executor)
    assert result.tensors.keys() == matrices.keys()
    assert result.left_out["table.weight"] == "it is an embedding, and so is kept by default"
    for name, rows in result.tensors.items():
        for row in rows:
            assert_agrees(row, [matrices[name]])


def test_each_array_of_a_list_is_taken():
    assert list(fpjit.sweep([heavy_tailed(4, 32), heavy_tailed(32)], FEW).tensors) == ["0", "1"]


def test_bits_count_as_they_are_printed():
    result = fpjit.sweep("normal", ["nvfp4", "e2m1:block=16,scale=e8m0"])
    assert 4.5 == result.candidates[1].bits_per_value < result.candidates[0].bits_per_value
    assert (
        [f.spec for f in result.front] == list(result.plan(4.5).values()) == [fpjit.Spec("nvfp4")]
    )
    with pytest.raises(ValueError, match="the cheapest plan takes 4.500"):
        result.plan(4.499)


def test_a_worker_that_sees_another_file_is_an_error(model, tmp_path):
    path = tmp_path / "model.safetensors"
    save_file(model, path)

    class Replacing(ThreadPoolExecutor):
        def submit(self, *work):
            fpjit.save(path, model | {"thin": np.ones(3, np.float32)})
            return super().submit(*work)

    with Replacing() as executor, pytest.raises(ValueError, match="another size than 'thin'"):
        fpjit.sweep(path, FEW, also="thin", executor=executor)


@pytest.mark.parametrize("block", ["16x16", "32", "row", "col", "tensor"])
def test_a_pair_is_one_block_and_a_list_several(block):
    spec = fpjit.Spec(f"int4:block={block},scale=e8m0")

    def tried(blocks):
        result = fpjit.sweep(np.ones((2, 8)), bits=4, kinds="int", scale="e8m0", block=blocks)
        return {figures.spec for figures in result.candidates}

    assert tried(spec.block) == {spec}
    assert tried([spec.block, 8]) == {spec, fpjit.Spec("int4:block=8,scale=e8m0")}


@pytest.mark.parametrize("block", [(16, 32, 64), ("row", "col"), (16, None)])
def test_another_tuple_is_no_block(block):
    with pytest.raises(TypeError, match="one block's rows and columns"):
        fpjit.sweep(np.ones((2, 8)), block=block)


def test_a_picture_is_saved_only_as_svg(tmp_path):
    picture = fpjit.plot("e2m1")
    with pytest.raises(ValueError, match="must end in .svg"):
        picture.save(tmp_path / "p.png")
    picture.save(tmp_path / "p.SVG")
    assert [path.read_text() for path in tmp_path.iterdir()] == [picture.svg]
