"""PyTorch's GPU, as torch_checks.py uses it: a real one, or the test driver in its place."""

import os
from contextlib import contextmanager
from ctypes import CDLL, byref, c_int, c_uint64, c_void_p

import torch

from fpjit import _qtensor, _torch
from fpjit.torch import _use


class RealGpu:
    device = "cuda"

    @contextmanager
    def busy_stream(self):
        """Work on it starts late, so a kernel that went to another stream would be too early."""
        stream = torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            torch.cuda._sleep(500_000_000)
            yield
        stream.synchronize()

    def capture(self, work):
        """Returns the work's result, and a function that runs it again."""
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            result = work()
        return result, graph.replay


class EmulatedPlace(_torch.Torch):
    def __init__(self):
        super().__init__("cuda", 0)
        self.torch_device = torch.device("cpu")
        self.current, self.captured = None, None

    def empty(self, shape, dtype):
        """A graph's memory lasts as long as the graph."""
        array = super().empty(shape, dtype)
        if self.is_capturing():
            self.captured.append(array)
        return array

    def upload(self, array):
        assert not self.is_capturing(), "a blocking copy"
        return super().upload(array)

    def download(self, array):
        assert not self.is_capturing(), "a blocking copy"
        return super().download(array)

    def is_capturing(self):
        return self.captured is not None

    def stream(self):
        return self.current


class EmulatedGpu:
    """PyTorch's own CUDA code cannot run on the test driver. So its CPU tensors are taken for the
    GPU's, and the driver's kernels work on them."""

    device = "cpu"

    def __init__(self):
        self.driver = CDLL(os.environ["FPJIT_CUDA_DRIVER"])
        c_int.in_dll(self.driver, "test_driver").value = 1  # Its first field, reaches_host.
        self.place, self.graphs, context = EmulatedPlace(), [], c_void_p()
        _torch.torch_place = _qtensor.torch_place = lambda kind, index: self.place
        _use.direct_product = lambda *_: None  # As it answers for a real GPU's tensors.
        self.call("cuInit", 0)
        self.call("cuDevicePrimaryCtxRetain", byref(context), 0)
        self.call("cuCtxPushCurrent", context)

    def call(self, name, *arguments):
        function = c_void_p()
        self.driver.cuGetProcAddress_v2(
            name.encode(), byref(function), 12000, c_uint64(1), byref(c_int())
        )
        assert self.driver._FuncPtr(function.value)(*arguments) == 0, name

    @contextmanager
    def busy_stream(self):
        stream = c_void_p()
        self.call("cuStreamCreate", byref(stream), 1)
        self.place.current = stream.value
        try:
            yield stream
        finally:
            self.place.current = None

    def capture(self, work):
        graph, runnable = c_void_p(), c_void_p()
        with self.busy_stream() as stream:
            self.call("cuStreamBeginCapture", stream, 0)
            self.place.captured = []
            self.graphs.append(self.place.captured)
            try:
                result = work()
            finally:
                self.place.captured = None
                self.call("cuStreamEndCapture", stream, byref(graph))
        self.call("cuGraphInstantiateWithFlags", byref(runnable), graph, c_uint64(0))
        return result, lambda: self.call("cuGraphLaunch", runnable, None)


gpu = EmulatedGpu() if "TEST_NVRTC_REAL" in os.environ else RealGpu()
