"""PyTorch's tensors, streams and graphs, and fpjit.torch, on a GPU. NumPy's arrays on the CPU give
the right results. It needs only unittest, since a borrowed machine may lack pytest."""

import pickle
import sys
import tempfile
import unittest
from pathlib import Path

import numpy as np
import torch
from numpy.testing import assert_allclose, assert_array_equal
from torch import nn

sys.path.insert(0, str(Path(__file__).resolve().parents[2] / "python"))

from torch_gpu import gpu

import fpjit
import fpjit.torch

generator = np.random.default_rng(1)


def normal(*shape):
    return generator.standard_normal(shape, np.float32)


def there(array):
    return torch.tensor(array, device=gpu.device)


def home(tensor):
    return tensor.detach().cpu().numpy()


class Check(unittest.TestCase):
    def assert_same_tensor(self, found, expected):
        self.assertEqual((found.device, found.spec), ("cuda:0", expected.spec))
        for name in ("codes", "scale_codes", "zeros", "tensor_scale"):
            if getattr(expected, name) is not None:
                assert_array_equal(home(getattr(found, name)), getattr(expected, name), name)


class Tensors(Check):
    def test_casts_give_the_cpus_bits(self):
        x = normal(2, 5, 64)
        for spec in ("e4m3", "mxfp4", "nvfp4", "nf4", "uint4:block=row,rule=minmax"):
            q, expected = fpjit.quantize(there(x), spec), fpjit.quantize(x, spec)
            self.assert_same_tensor(q, expected)
            assert_array_equal(home(fpjit.dequantize(q)), fpjit.dequantize(expected))

    def test_views_and_narrow_dtypes(self):
        x = there(normal(4, 6, 33)).bfloat16()
        for view in (x[1:, :, 1:], x.transpose(0, 2), x[:0]):
            found = fpjit.simulate(view, "e3m2:round=stochastic", seed=5)
            expected = fpjit.simulate(home(view.float()), "e3m2:round=stochastic", seed=5)
            self.assertEqual((found.dtype, found.device), (x.dtype, x.device))
            assert_array_equal(home(found.float()), expected)
        codes = fpjit.quantize(x, "e4m3").to_torch()
        assert_array_equal(home(codes.float()), fpjit.simulate(home(x.float()), "e4m3"))

    def test_bad_codes_and_zero_points_are_refused(self):
        with self.assertRaisesRegex(ValueError, "one code of 4 bits"):
            fpjit.QTensor.from_array(there(np.uint8([1, 16])), "e2m1")
        with self.assertRaisesRegex(ValueError, "zeros must be integers from 0 to 255"):
            fpjit.quantize(there(normal(4)), "uint8", scales=1, zeros=there(np.float32([0.5])))

    def test_files_and_pickles(self):
        x = normal(8, 32)
        q, expected = fpjit.quantize(there(x), "nvfp4"), fpjit.quantize(x, "nvfp4")
        with tempfile.TemporaryDirectory() as folder:
            fpjit.save(f"{folder}/q.safetensors", {"q": q})
            self.assert_same_tensor(q, fpjit.load(f"{folder}/q.safetensors")["q"])
        if gpu.device == "cuda":
            self.assert_same_tensor(pickle.loads(pickle.dumps(q)), expected)


class Products(Check):
    def test_plain_and_prepacked_weights(self):
        x, w = there(normal(3, 256)).bfloat16(), normal(64, 256)
        q = fpjit.quantize(there(w), "mxfp4")
        expected = home(x.float()) @ fpjit.simulate(w, "mxfp4").T
        for weights in (q.T, fpjit.prepack(q.T)):
            assert_allclose(home(fpjit.matmul(x, weights)), expected, atol=1e-3)


class Streams(Check):
    def test_a_call_follows_the_current_stream(self):
        x = normal(64, 96)
        source, later = there(x), there(0 * x)
        fpjit.simulate(later, "e4m3:block=tensor")
        with gpu.busy_stream():
            later.copy_(source)
            found = fpjit.simulate(later, "e4m3:block=tensor")
        assert_array_equal(home(found), fpjit.simulate(x, "e4m3:block=tensor"))


class Graphs(Check):
    def assert_replays(self, work, shape):
        """The same calls serve NumPy's arrays."""
        x = there(normal(*shape))
        work(x)
        result, replay = gpu.capture(lambda: work(x))
        for _ in range(2):
            x.copy_(there(normal(*shape)))
            replay()
            assert_allclose(home(result), work(home(x)), rtol=1e-5, atol=1e-5)

    def test_a_cast_with_a_workspace(self):
        self.assert_replays(lambda x: fpjit.simulate(x, "nvfp4"), (16, 64))

    def test_numbers_and_lists_are_captured_by_value(self):
        self.assert_replays(lambda x: fpjit.simulate(x, "int8", scales=0.125, zeros=3), (4, 8))
        bias = normal(600).tolist()
        self.assert_replays(lambda x: fpjit.matmul(x[:2], x.T, bias=bias), (600, 8))

    def test_a_check_that_would_wait_is_refused(self):
        x, zeros = there(normal(4)), there(np.float32([3]))
        fpjit.quantize(x, "uint8", scales=1, zeros=zeros)
        with self.assertRaisesRegex(ValueError, "a capture forbids: make it an array of uint8"):
            gpu.capture(lambda: fpjit.quantize(x, "uint8", scales=1, zeros=zeros))


class Layers(Check):
    def test_a_layer_and_its_gradients(self):
        roles = {"weights": "mxfp4", "activations": "mxfp8", "gradients": "e5m2:block=tensor"}
        layer = fpjit.torch.Linear(64, 32, bias=False, device=gpu.device, **roles)
        x, g = there(normal(8, 64)).requires_grad_(), normal(8, 32)
        y = layer(x)
        y.backward(there(g))
        values = home(layer.weight), home(x), g
        w, a, g = (fpjit.simulate(*pair) for pair in zip(values, roles.values(), strict=True))
        assert_allclose(home(y), a @ w.T, atol=1e-4)
        assert_allclose(home(x.grad), g @ w, atol=1e-4)
        assert_allclose(home(layer.weight.grad), g.T @ a, atol=1e-4)

    def test_delayed_scaling(self):
        rounding = fpjit.torch.FakeQuantize(fpjit.ScalingState("e4m3", window=2))
        state = fpjit.ScalingState("e4m3", window=2)
        for gain in (1, 100, 0.1, 1):
            x = gain * normal(4, 16)
            assert_array_equal(home(rounding(there(x))), fpjit.dequantize(state.quantize(x)))
        self.assertEqual(rounding.scaling.save(), state.save())

    def test_a_packed_model_is_saved_and_loaded(self):
        def network():
            return nn.Sequential(nn.Linear(128, 64), nn.ReLU(), nn.Linear(64, 32)).to(gpu.device)

        model, x = fpjit.torch.convert(network(), weights="mxfp4"), there(normal(2, 128))
        expected = home(model(x))
        other = fpjit.torch.pack(network(), weights="mxfp4")
        other.load_state_dict(fpjit.torch.pack(model).state_dict())
        for packed in (model, other):
            assert_allclose(home(packed(x)), expected, atol=1e-4)

    def test_calibration_runs_where_the_model_is(self):
        layer, x = nn.Linear(32, 16), normal(200, 4) @ normal(4, 32)
        errors = []
        for batches in (None, [there(x)]):
            packed = fpjit.torch.pack(layer.to(gpu.device), weights="nvfp4", calibration=batches)
            errors.append(np.square(home(packed(there(x)) - layer(there(x)))).mean())
        self.assertLess(errors[1], 0.5 * errors[0])

    def test_embeddings_convolutions_and_experts_move_to_the_gpu(self):
        class Model(nn.Module):
            def __init__(self):
                super().__init__()
                self.table, self.conv = nn.Embedding(16, 64), nn.Conv1d(4, 4, 1)
                self.experts = nn.Parameter(torch.randn(2, 32, 64))

            def forward(self, tokens):
                return self.conv(self.table(tokens)) @ self.experts.mT

        model = fpjit.torch.pack(Model(), weights="mxfp4", also="table")
        tokens = torch.arange(8).view(2, 4)
        expected = model(tokens).detach().numpy()
        # The convolution is cuDNN's, which may run in TF32.
        assert_allclose(home(model.to(gpu.device)(tokens.to(gpu.device))), expected, atol=0.05)


if __name__ == "__main__":
    unittest.main(verbosity=2)
