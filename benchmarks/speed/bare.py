"""A bundle's products and attention with nothing between them, which no step can beat."""

import time

import numpy as np
import onnx
import onnxruntime as ort
from engines import CORES
from onnx import TensorProto, helper

CHUNK = 256  # a longer prompt goes in pieces, which stay in the processor's cache
ANGLES = "angles"


class Bare:
    """For a Llama at one rank. Each kernel has its own weights, and reads made-up inputs."""

    def load(self, folder):
        model = onnx.load(f"{folder}/rank0/model.onnx", load_external_data=False)
        graph = model.graph
        self.weights = {tensor.name: tensor for tensor in graph.initializer}
        self.made_by = {node.output[0]: node for node in graph.node}
        self.pasts = {value.name: value for value in graph.input}
        self.operands, self.caches, self.nodes = {}, {}, []
        products = [x for x in graph.node if x.op_type in ("MatMulNBits", "QGemm")]
        for node in graph.node:
            if node.op_type == "GroupQueryAttention":
                self._add_attention(node)
            elif node in products:
                self._add_product(node, is_head=node == products[-1])
        self.result = products[-1].output[0]
        self._open(model, f"{folder}/rank0")

    def _operand(self, dtype, width, is_head=False):
        name = f"{dtype}{width}{is_head}"
        self.operands[name] = dtype, width, is_head
        return name

    def _add_product(self, node, is_head):
        scales = 2 if node.op_type == "MatMulNBits" else 4
        if scaling := self.made_by.get(node.input[scales]):
            node.input[scales] = scaling.input[0]
        if node.op_type == "MatMulNBits":
            node.input[0] = self._operand("float32", helper.get_node_attr_value(node, "K"), is_head)
        else:
            node.input[0] = self._operand("uint8", self.weights[node.input[3]].dims[1], is_head)
            if (zero_points := self.made_by[node.input[5]]) not in self.nodes:
                self.nodes.append(zero_points)
        self.nodes.append(node)

    def _add_attention(self, node):
        _, kv_heads, _, size = (
            axis.dim_value for axis in self.pasts[node.input[3]].type.tensor_type.shape.dim
        )
        self.head_size, heads = size, helper.get_node_attr_value(node, "num_heads")
        pasts = node.input[3:5]
        self.caches |= dict.fromkeys(zip(pasts, node.output[1:], strict=True), kv_heads)
        packed = self._operand("float32", (heads + 2 * kv_heads) * size)
        node.input[:] = [packed, "", "", *pasts, "last", "total", ANGLES, ANGLES]
        self.nodes.append(node)

    def _open(self, model, folder):
        types = {
            name: helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
            for name, (dtype, *_) in self.operands.items()
        }
        types |= dict.fromkeys(["last", "total"], TensorProto.INT32)
        types |= dict.fromkeys([ANGLES, *(past for past, _ in self.caches)], TensorProto.FLOAT)
        results = [self.result, *(present for _, present in self.caches)]
        read = {name for node in self.nodes for name in node.input}
        graph = helper.make_graph(
            self.nodes,
            "bare",
            [helper.make_tensor_value_info(name, dtype, None) for name, dtype in types.items()],
            [helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in results],
            [tensor for name, tensor in self.weights.items() if name in read],
        )
        header = {"opset_imports": model.opset_import, "ir_version": model.ir_version}
        options = ort.SessionOptions()
        options.intra_op_num_threads, options.enable_mem_pattern = CORES, False
        options.execution_order = ort.ExecutionOrder.PRIORITY_BASED
        options.add_session_config_entry(
            "session.model_external_initializers_file_folder_path", folder
        )
        bare = helper.make_model(graph, **header).SerializeToString()
        self.session = ort.InferenceSession(bare, options)

    def generate(self, prompts, count):
        batch, length = len(prompts), len(prompts[0])
        binding, capacity = self.session.io_binding(), length + count
        binding.bind_cpu_input(ANGLES, np.full((capacity, self.head_size // 2), 0.7, np.float32))
        caches = []  # a binding does not keep them alive
        for (past, present), heads in self.caches.items():
            cache = np.full((batch, heads, capacity, self.head_size), 0, np.float32)
            caches.append(ort.OrtValue.ortvalue_from_numpy(cache))
            binding.bind_ortvalue_input(past, caches[-1])
            binding.bind_ortvalue_output(present, caches[-1])
        pieces = [(past, min(CHUNK, length - past)) for past in range(0, length, CHUNK)]
        first = sum(self._step(binding, batch, *piece) for piece in pieces)
        rest = sum(self._step(binding, batch, past, 1) for past in range(length, capacity - 1))
        return first, first + rest

    def _step(self, binding, batch, past, new):
        feeds = {
            name: np.ones((batch, 1 if is_head else new, width), dtype)
            for name, (dtype, width, is_head) in self.operands.items()
        }
        # QGemm takes a matrix.
        feeds |= {name: np.concatenate(x) for name, x in feeds.items() if x.dtype == np.uint8}
        feeds["last"] = np.full(batch, past + new - 1, np.int32)
        feeds["total"] = np.array(past + new, np.int32)
        for name, value in feeds.items():
            binding.bind_cpu_input(name, value)
        binding.bind_output(self.result)
        start = time.perf_counter()
        self.session.run_with_iobinding(binding)
        return time.perf_counter() - start
