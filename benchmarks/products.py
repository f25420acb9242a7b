"""ONNX Runtime's bare integer products, which bound every step: python benchmarks/products.py

Prints milliseconds for 100 million weights, which come from memory as a model's do.
"""

import statistics
import time

import numpy as np
import onnxruntime as ort
from onnx import TensorProto, helper, numpy_helper

FEATURES, OUT, MATRICES = 2048, 4096, 24
KERNELS = {
    "int8, a scale a row (ours)": None,
    "int8, groups of 32 (the peer's)": (8, 32),
    "int4, groups of 64 (ours)": (4, 64),
    "int4, groups of 32 (the peer's)": (4, 32),
}
CASES = [(1, 1), (2, 1), (2, 2), (2, 8), (2, 256)]  # cores and tokens
random = np.random.default_rng(0)


def products(kernel):
    """One input, by many matrices."""
    tensors = {"step": np.float32(0.05), "zero": np.uint8(128)}
    nodes = [] if kernel else [helper.make_node("QuantizeLinear", ["x", "step", "zero"], ["codes"])]
    for index in range(MATRICES):
        matrix, scales = f"matrix{index}", f"scales{index}"
        if kernel:
            bits, group = kernel
            shape = OUT, FEATURES // group
            tensors[matrix] = random.integers(256, size=(*shape, group * bits // 8), dtype=np.uint8)
            op, inputs = "MatMulNBits", ["x", matrix, scales]
            sizes = {"K": FEATURES, "N": OUT, "bits": bits, "block_size": group}
            attributes = {"accuracy_level": 4, **sizes}
        else:
            shape, attributes = OUT, {}
            tensors[matrix] = random.integers(-64, 64, (FEATURES, OUT), np.int8)
            op, inputs = "MatMulIntegerToFloat", ["codes", matrix, "step", scales, "zero"]
        tensors[scales] = random.random(shape, np.float32)
        nodes.append(helper.make_node(op, inputs, [f"y{index}"], None, None, "com.microsoft"))
        nodes[-1].attribute.extend(helper.make_attribute(*pair) for pair in attributes.items())
    names = "x", *(f"y{index}" for index in range(MATRICES))
    x, *ys = (helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in names)
    stored = [numpy_helper.from_array(np.asarray(value), name) for name, value in tensors.items()]
    opsets = [helper.make_opsetid("", 23), helper.make_opsetid("com.microsoft", 1)]
    graph = helper.make_graph(nodes, "products", [x], ys, stored)
    return helper.make_model(graph, opset_imports=opsets, ir_version=11).SerializeToString()


def session(model, cores):
    options = ort.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = cores, 3
    options.add_session_config_entry("session.force_spinning_stop", "1")
    return ort.InferenceSession(model, options)


def main():
    sessions = {}
    for name, kernel in KERNELS.items():
        model = products(kernel)
        sessions |= {(name, cores): session(model, cores) for cores in (1, 2)}
    times = {(name, *case): [] for case in CASES for name in KERNELS}
    for turn in range(21):  # in turns, so that drift touches all alike
        for (name, cores, tokens), seconds in times.items():
            if tokens < 256 or turn % 10 == 0:
                x, start = (
                    random.standard_normal((tokens, FEATURES), np.float32),
                    time.perf_counter(),
                )
                sessions[name, cores].run(None, {"x": x})
                seconds.append(time.perf_counter() - start)
    titles = ["1 token, one core", "1 token", "2 tokens", "8 tokens", "256 tokens"]
    print(f"| Weights | {' | '.join(titles)} |\n" + "|---" * 6 + "|")
    scale = 1e3 * 1e8 / (FEATURES * OUT * MATRICES)
    for name in KERNELS:
        cells = (f"{scale * statistics.median(times[name, *case]):.3g}" for case in CASES)
        print(f"| {name} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
