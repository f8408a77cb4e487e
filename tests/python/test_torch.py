import pickle

import ml_dtypes
import numpy as np
import pytest
import torch
from helpers import assert_same, assert_same_tensor

import fpjit
from fpjit import QTensor

FLOAT8 = [name for name in dir(torch) if name.startswith("float8_")]
VIEWS = {
    "dense": lambda x: x,
    "transposed": lambda x: x[0].T,
    "stepped": lambda x: x[1, ::2, 1::3],
    "expanded": lambda x: x[0, 0].expand(3, 2, 40),
    "permuted": lambda x: x.permute(2, 0, 1),
    "no axes": lambda x: x[1, 1, 1],
    "empty": lambda x: x[:, :0],
}


@pytest.mark.parametrize("spec", ["e4m3", "nvfp4", "int4:block=8,scale=bf16,rule=minmax"])
@pytest.mark.parametrize("view", VIEWS)
def test_gives_numpys_results_as_tensors(normal, view, spec):
    x = VIEWS[view](torch.from_numpy(normal(3, 6, 40)))
    q, expected = fpjit.quantize(x, spec), fpjit.quantize(x.numpy(), spec)
    assert_same_tensor(q, expected, torch.Tensor.numpy)
    assert_same_tensor(pickle.loads(pickle.dumps(q)), expected, torch.Tensor.numpy)
    assert_same(fpjit.dequantize(q).numpy(), fpjit.dequantize(expected))
    assert_same(fpjit.simulate(x, spec).numpy(), fpjit.dequantize(expected))


def test_keeps_bf16(normal):
    x = torch.from_numpy(normal(4, 9)).bfloat16()
    expected = x.to(torch.float8_e4m3fn).bfloat16()
    for y in (
        fpjit.simulate(x, torch.float8_e4m3fn),
        fpjit.dequantize(fpjit.quantize(x, "e4m3"), dtype="bf16"),
    ):
        assert y.dtype == torch.bfloat16 and torch.equal(y, expected)


@pytest.mark.parametrize("name", FLOAT8)
def test_float8_converts_with_the_same_bits(name):
    codes = torch.arange(256, dtype=torch.uint8).view(2, 8, 16)
    x = codes.view(getattr(torch, name))
    q = QTensor.from_array(x)
    np.testing.assert_equal(fpjit.dequantize(q).numpy(), x.float().numpy())
    assert q.to_numpy().dtype == getattr(ml_dtypes, name)
    for back in (q.to_torch(), QTensor.from_array(q.to_numpy()).to_torch()):
        assert back.dtype == x.dtype and torch.equal(back.view(torch.uint8), codes)
    assert q.to_torch().data_ptr() == x.data_ptr()


def test_fp4_comes_in_pairs():
    x = torch.tensor([[0.5, 1, 1.5, 2], [3, 4, 6, -6]])
    q = fpjit.quantize(x, "e2m1")
    pairs = q.to_torch()
    assert pairs.dtype == torch.float4_e2m1fn_x2
    assert pairs.view(torch.uint8).tolist() == [[0x21, 0x43], [0x65, 0xF7]]
    assert torch.equal(fpjit.dequantize(pairs), x)
    assert torch.equal(fpjit.dequantize(q.T.to_torch()), x.T)
    assert torch.equal(fpjit.dequantize(fpjit.simulate(pairs, "e4m3")), x)
    scales = torch.tensor([[2.0], [0.5]])
    scaled = QTensor.from_array(pairs, "mxfp4", scales=scales.to(torch.float8_e8m0fnu))
    assert torch.equal(fpjit.dequantize(scaled), x * scales)
    assert scaled.scale_codes.tolist() == [[128], [126]]
    with pytest.raises(ValueError, match="even length"):
        fpjit.quantize(x[:, :3], "e2m1").to_torch()


def test_reads_tensors_that_require_grad(normal):
    weight = torch.nn.Parameter(torch.from_numpy(normal(2, 3, 8)))
    for x in (weight, (2 * weight).permute(1, 0, 2)):
        y = fpjit.simulate(x, "mxfp8")
        assert not y.requires_grad and torch.equal(y, fpjit.simulate(x.detach(), "mxfp8"))


def test_autograd_hears_of_a_write(normal):
    weight = torch.nn.Parameter(torch.from_numpy(normal(8)))
    loss = (weight * weight).sum()
    with pytest.raises(ValueError, match="no_grad"):
        fpjit.simulate(weight, "e4m3", out=weight)
    with torch.no_grad():
        fpjit.simulate(weight, "e4m3", out=weight)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_writes_under_inference_mode():
    with torch.inference_mode():
        x = torch.tensor([0.3])
        assert fpjit.simulate(x, "e2m1", out=x).item() == 0.5


def test_writes_an_out_that_does_not_fold(normal):
    x = torch.from_numpy(normal(4, 3, 5))
    out = torch.zeros(3, 4, 5).transpose(0, 1)
    assert fpjit.simulate(x, "e4m3", out=out) is out
    assert torch.equal(out, fpjit.simulate(x, "e4m3"))


def test_follows_memory_that_moves():
    q = fpjit.quantize(torch.tensor([1.0, 2.0]), "e4m3")
    fpjit.dequantize(q)
    q.codes.share_memory_().zero_()
    assert fpjit.dequantize(q).tolist() == [0, 0]


def test_mixes_with_numpy_on_the_cpu(normal):
    a, b = normal(3, 8), normal(8, 2)
    assert_same(fpjit.matmul(torch.from_numpy(a), b).numpy(), fpjit.matmul(a, torch.from_numpy(b)))
    codes = torch.tensor([[1, 2]], dtype=torch.uint8)
    q = QTensor("uint8:block=1", (1, 2), codes, scales=np.float32([[2, 3]]), zeros=torch.tensor(1))
    assert q.scale_codes.dtype == torch.uint32 and fpjit.dequantize(q).tolist() == [[0, 3]]


@pytest.mark.parametrize(
    ("x", "error", "cause"),
    [
        (torch.ones(2, device="meta"), ValueError, "meta"),
        (torch.eye(2).to_sparse(), TypeError, "sparse"),
        (torch.arange(2), TypeError, "int64"),
        (torch.tensor([1j]).conj().imag, ValueError, "resolve_neg"),
    ],
)
def test_refuses(x, error, cause):
    with pytest.raises(error, match=cause):
        fpjit.quantize(x, "e4m3")


def test_names_a_missing_dtype():
    with pytest.raises(TypeError, match="PyTorch has no dtype for e3m2"):
        fpjit.quantize(torch.ones(2), "e3m2").to_torch()


def test_bits_that_do_not_fit_are_not_dropped():
    codes = torch.tensor([1, 4096], dtype=torch.uint16)
    with pytest.raises(ValueError, match="one code of 12 bits"):
        QTensor.from_array(codes, "uint12")
    assert fpjit.dequantize(QTensor.from_array(codes, "uint13")).tolist() == [1, 4096]


def test_tensors_with_no_memory_are_refused():
    class Wrapper(torch.Tensor):
        __torch_dispatch__ = classmethod(lambda *_, **__: NotImplemented)

    freed, shrunk, later = (torch.ones(4, 64, dtype=torch.float16)[1:] for _ in range(3))
    q = fpjit.QTensor.from_array(later)
    for view, size in ((freed, 0), (shrunk, 200), (later, 0)):
        view.untyped_storage().resize_(size)
    wrapper = torch.Tensor._make_wrapper_subclass(Wrapper, (2, 64), (64, 1), storage_offset=64)
    for x in (freed, shrunk, q, wrapper):
        with pytest.raises(TypeError, match="no memory of its own"):
            fpjit.quantize(x, "mxfp4")
    with pytest.raises(TypeError, match="no memory of its own"):
        torch.vmap(lambda row: fpjit.simulate(row, "e4m3"))(torch.ones(2, 2))


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_a_write_to_a_copy_raises(mode):
    with mode():
        q, wide = fpjit.quantize(torch.ones(2, 32), "mxfp8"), fpjit.quantize(torch.ones(2), "bf16")
        writes = [lambda: q.scales.mul_(2), lambda: wide.to_torch().zero_()]
        writes += [lambda: q.T.codes[0].fill_(1), lambda: torch.ones(2, 1, out=q.scales)]
        writes += [lambda: q.scales.data.__setitem__(0, 1), lambda: q.scales.numpy().fill(1)]
        for write in writes:
            with pytest.raises(ValueError, match="read-only"):
                write()
        for made in (q.scales * 1, q.scales.clone(), pickle.loads(pickle.dumps(q.scales))):
            assert type(made) is torch.Tensor and made.add_(1).tolist() == [[1 + 2**-8]] * 2
        q.codes.zero_()
        assert not fpjit.dequantize(q).any()
