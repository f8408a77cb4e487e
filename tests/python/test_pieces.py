"""Indexing, joining and moving QTensors, against the same on their values."""

import numpy as np
import pytest
import torch
from helpers import assert_same, assert_same_tensor
from test_gpu import GpuArray

import fpjit

BY_ROWS = ["e2m1", "mxfp6", "nvfp4", "uint3:block=16,rule=minmax,scale=f16", "int12:block=row"]
BY_ROWS += ["e4m3:block=tensor", "int4:block=col", "mxfp4:rotate=16"]
KEYS = [1, -1, np.s_[1:], np.s_[::-1, 1:3], np.s_[..., 32:], np.s_[[2, 0, 2]], np.s_[:, None, 0]]
KEYS += [np.array([True, False, True]), np.s_[0, 0], np.s_[:0], np.s_[..., :0], ...]


def values(q):
    return np.asarray(fpjit.dequantize(q))


@pytest.mark.parametrize("library", ["numpy", "torch"])
@pytest.mark.parametrize("spec", BY_ROWS)
def test_an_index_takes_the_same_values(normal, spec, library):
    q = fpjit.quantize(normal(3, 4, 80), spec).to(library=library)
    for key in KEYS:
        assert q[key].spec == q.spec
        assert_same(values(q[key]), values(q)[key])


@pytest.mark.parametrize("library", ["numpy", "torch"])
@pytest.mark.parametrize("spec", ["e2m1", "int3:block=row", "int12:block=40"])
def test_a_slice_may_start_and_end_within_a_byte(normal, spec, library):
    q = fpjit.quantize(normal(2, 33), spec).to(library=library)
    for key in (np.s_[:, 1:], np.s_[:, :5], np.s_[1, ::-3]):
        assert_same(values(q[key]), values(q)[key])
    assert q[:, :5].codes[0, -1] >> (5 * q.spec.bits % 8) == 0


def test_a_range_of_rows_shares_memory(normal):
    q = fpjit.quantize(normal(6, 64), "mxfp4")
    part = q[2:5]
    assert np.shares_memory(part.codes, q.codes) and np.shares_memory(
        part.scale_codes, q.scale_codes
    )


def test_transposed_and_supplied_parts_are_kept(normal):
    q = fpjit.quantize(normal(8, 32), "int4:block=16", zeros=1, tensor_scale=3).T
    assert_same(values(q[16:, 2:5]), values(q)[16:, 2:5])
    assert_same_tensor(fpjit.concatenate([q[:16], q[16:]]), q)


@pytest.mark.parametrize(
    ("spec", "key", "kind", "saying"),
    [
        ("mxfp4", np.s_[:, 16:], ValueError, "columns must keep to the blocks of 32"),
        ("int4:block=4x4", np.s_[2:6], ValueError, "rows must keep to the blocks of 4"),
        ("int4:rotate=8", np.s_[:, :4], ValueError, "whole rotated runs of 8"),
        ("int4:rotate=2x1", np.s_[::-1], ValueError, "whole rotated runs of 2"),
        ("e4m3", np.s_[0, 0], TypeError, "last axis takes only a slice"),
        ("e4m3", np.s_[:, :, :], IndexError, "too many"),
        ("e4m3", 8, IndexError, "out of bounds"),
    ],
)
def test_an_index_that_would_change_values_is_refused(normal, spec, key, kind, saying):
    with pytest.raises(kind, match=saying):
        fpjit.quantize(normal(8, 64), spec)[key]


@pytest.mark.parametrize("library", ["numpy", "torch"])
@pytest.mark.parametrize("spec", [*BY_ROWS, "int5:block=2x8,rotate=2x1"])
def test_pieces_join_to_the_whole(normal, spec, library):
    q = fpjit.quantize(normal(3, 6, 80), spec).to(library=library)
    expected = q.to(library="numpy")
    assert_same_tensor(fpjit.concatenate([q[:1], q[:0], q[1:]]), expected)
    assert_same_tensor(fpjit.concatenate((q[:, :4], q[:, 4:]), axis=-2), expected)


def test_tensors_that_cannot_be_joined_are_named(normal):
    def pair(first, second=None, shape=(4, 32)):
        return fpjit.quantize(normal(3, 32), first), fpjit.quantize(normal(*shape), second or first)

    for tensors, saying in [
        (pair("nvfp4"), "all rows share the tensor_scale"),
        (pair("int4:block=col"), "all rows share the scales"),
        (pair("int4:block=2x2"), "ends within a block or run of 2 rows"),
        (pair("mxfp4", "mxfp8"), "the same spec"),
        (pair("mxfp4", shape=(4, 64)), "the same other axes"),
        ([], "no tensor"),
    ]:
        with pytest.raises(ValueError, match=saying):
            fpjit.concatenate(tensors)
    with pytest.raises(ValueError, match="join along rows"):
        fpjit.concatenate(pair("mxfp4"), axis=1)
    with pytest.raises(TypeError, match="needs a QTensor, not a ndarray"):
        fpjit.concatenate([normal(2, 2)])


def test_a_tensor_moves_between_libraries_and_devices(normal):
    x = normal(4, 32)
    q = fpjit.quantize(x, "nvfp4")
    moved = q.to(torch.device("cpu"), library="torch")
    assert q.to("cpu") is q and isinstance(moved.codes, torch.Tensor)
    assert_same_tensor(moved.to(library="numpy"), q)
    there = fpjit.quantize(GpuArray(x), "nvfp4")
    joined = fpjit.concatenate([there[:1], there[1:]]).to("cuda:1")
    assert joined.device == "cuda:1"
    assert_same_tensor(joined.to("cpu", library="numpy"), q)
    for wrong, saying in [("cuda", "NumPy has no arrays on cuda"), (torch.float16, "dequantize")]:
        with pytest.raises(ValueError, match=saying):
            q.to(wrong)
