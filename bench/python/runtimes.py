"""Products with few rows beside two runtimes' kernels for 4-bit weights.

usage: runtimes.py [FILTER]

Each side rounds the activations to 8 bits, and goes through 256 MB of copies of its own prepacked
weights, so that none is in cache. Times are for one product.
"""

import ctypes
import importlib.metadata
import sys
from collections.abc import Callable
from functools import partial

import numpy as np
import onnxruntime
from onnx import TensorProto, helper, numpy_helper
from turns import each_thread_count, print_heading, print_row, read_filter, take_turns

import fpjit

SIDE, BLOCK, COPIES, MOST_ERROR = 4096, 32, 28, 0.02
IK_PACKAGE, IK_F32, IK_Q4_0_IN_EIGHTS = "ik-llama-cpp-python", 0, 202


def ours(x: np.ndarray, q: fpjit.QTensor) -> Callable[[], np.ndarray]:
    copies = [fpjit.prepack(q.T) for _ in range(COPIES)]
    return lambda: [fpjit.matmul(x, w, quantize_a=f"int8:block={BLOCK}") for w in copies][-1]


def by_onnxruntime(x: np.ndarray, q: fpjit.QTensor, threads: int) -> Callable[[], np.ndarray]:
    nodes, constants, outputs = [], [], []
    for i in range(COPIES):
        # It would keep only one of several equal copies.
        codes = np.roll(q.codes["codes"], COPIES - 1 - i, 0).reshape(SIDE, -1, BLOCK // 2)
        planes = {f"codes{i}": codes, f"scales{i}": q.planes["d"].ravel()}
        constants += [numpy_helper.from_array(plane, name) for name, plane in planes.items()]
        sizes = {"K": SIDE, "N": SIDE, "bits": 4, "block_size": BLOCK, "accuracy_level": 4}
        nodes.append(
            helper.make_node(
                "MatMulNBits", ["x", *planes], [f"y{i}"], domain="com.microsoft", **sizes
            )
        )
        outputs.append(helper.make_tensor_value_info(f"y{i}", TensorProto.FLOAT, None))
    inputs = [helper.make_tensor_value_info("x", TensorProto.FLOAT, x.shape)]
    versions = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
    graph = helper.make_graph(nodes, "products", inputs, outputs, constants)
    model = helper.make_model(graph, opset_imports=versions, ir_version=10)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.add_session_config_entry("session.force_spinning_stop", "1")
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    return lambda: session.run(None, {"x": x})[-1]


class ArenaOptions(ctypes.Structure):
    _fields_ = (("bytes", ctypes.c_size_t), ("memory", ctypes.c_void_p), ("is_bare", ctypes.c_bool))


def by_ik_llama(x: np.ndarray, q: fpjit.QTensor, threads: int) -> Callable[[], np.ndarray]:
    """Its encoder finds the same codes in their own values, and repacks them."""
    path = next(file for file in importlib.metadata.files(IK_PACKAGE) if file.name == "libggml.so")
    library, wide = ctypes.CDLL(path.locate()), ctypes.c_int64

    def call(name: str, *arguments: object) -> ctypes.c_void_p:
        function = library[f"ggml_{name}"]
        function.restype = ctypes.c_void_p
        return ctypes.c_void_p(function(*arguments))

    arena = call("init", ArenaOptions(2 * COPIES * q.nbytes))
    values, codes = fpjit.dequantize(q), np.empty(q.nbytes, np.uint8)
    buffers = ctypes.c_void_p(values.ctypes.data), ctypes.c_void_p(codes.ctypes.data)
    call("quantize_chunk", IK_Q4_0_IN_EIGHTS, *buffers, wide(0), wide(SIDE), wide(SIDE), None)
    rows, graph = (
        call("new_tensor_2d", arena, IK_F32, wide(SIDE), wide(len(x))),
        call("new_graph", arena),
    )
    ctypes.memmove(call("get_data", rows), x.ctypes.data, x.nbytes)
    for _ in range(COPIES):
        weights = call("new_tensor_2d", arena, IK_Q4_0_IN_EIGHTS, wide(SIDE), wide(SIDE))
        ctypes.memmove(call("get_data", weights), codes.ctypes.data, codes.nbytes)
        last = call("mul_mat", arena, weights, rows)
        call("build_forward_expand", graph, last)

    def run() -> np.ndarray:
        call("graph_compute_with_ctx", arena, graph, threads)
        result = np.empty_like(x)
        ctypes.memmove(result.ctypes.data, call("get_data", last), result.nbytes)
        return result

    return run


def main(wanted: str) -> None:
    peers = {
        "onnxruntime's MatMulNBits": by_onnxruntime,
        "ik_llama.cpp, built for AVX2": by_ik_llama,
    }
    label = "M={}, f32 as int8 x q4_0.T".format
    chosen = [
        (m, peer) for m in (1, 16) for peer in peers if wanted in f"{label(m)} {peer}".lower()
    ]
    if not chosen:
        return
    normal = partial(np.random.default_rng(1).standard_normal, dtype=np.float32)
    q = fpjit.quantize(normal((SIDE, SIDE)), "q4_0")
    print_heading("Prepacked weights beside other runtimes; N = K = 4096")
    for threads in each_thread_count():
        for rows, peer in chosen:
            x = normal((rows, SIDE))
            medians, results = take_turns(ours(x, q), peers[peer](x, q, threads))
            print_row(label(rows), peer, threads, *(median / COPIES for median in medians))
            exact = x @ fpjit.dequantize(q).T
            if any(
                not np.linalg.norm(y - exact) < MOST_ERROR * np.linalg.norm(exact) for y in results
            ):
                sys.exit(f"{label(rows)}: our result or that of {peer} is wrong")


if __name__ == "__main__":
    main(read_filter(__doc__))
