"""The inference workloads and ResNet-18 as ONNX graphs. Weights are constants, which ONNX Runtime packs at load."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnxruntime
from contest import Contender
from onnx import TensorProto, helper, numpy_helper
from workloads import Workload

OPSETS = [helper.make_opsetid("", 20), helper.make_opsetid("com.microsoft", 1)]
IR_VERSION = 9


class Graph:
    """Values go by their names."""

    def __init__(self) -> None:
        self.nodes: list[Any] = []
        self.constants: list[Any] = []
        self.feeds: dict[str, np.ndarray] = {}

    def input(self, array: np.ndarray) -> str:
        name = f"input{len(self.feeds)}"
        self.feeds[name] = array
        return name

    def constant(self, array: Any) -> str:
        self.constants.append(numpy_helper.from_array(np.asarray(array), f"constant{len(self.constants)}"))
        return self.constants[-1].name

    def apply(self, operator: str, *operands: str, **attributes: Any) -> str:
        self.nodes.append(helper.make_node(operator, operands, [f"value{len(self.nodes)}"], **attributes))
        return self.nodes[-1].output[0]

    def conv(self, x: str, w: np.ndarray, stride: int = 1, pad: int = 0) -> str:
        return self.apply("Conv", x, self.constant(w), strides=[stride] * 2, pads=[pad] * 4)

    def contender(self, result: str) -> Contender:
        inputs = [helper.make_tensor_value_info(name, TensorProto.FLOAT, a.shape) for name, a in self.feeds.items()]
        outputs = [helper.make_tensor_value_info(result, TensorProto.FLOAT, None)]
        graph = helper.make_graph(self.nodes, "workload", inputs, outputs, self.constants)
        model = helper.make_model(graph, opset_imports=OPSETS, ir_version=IR_VERSION)
        runtime = onnxruntime.InferenceSession(model.SerializeToString(), providers=["CPUExecutionProvider"])
        return Contender(lambda: runtime.run([result], self.feeds))


def linear_gelu(graph: Graph, x: np.ndarray, w: np.ndarray, b: np.ndarray) -> str:
    return graph.apply("Gelu", graph.apply("Gemm", graph.input(x), graph.constant(w), graph.constant(b), transB=1))


def attention(graph: Graph, *arrays: np.ndarray) -> str:
    return graph.apply("MultiHeadAttention", *map(graph.input, arrays), domain="com.microsoft", num_heads=1)


def max_plus(graph: Graph, a: np.ndarray, b: np.ndarray) -> str:
    sums = graph.apply("Add", graph.input(a[:, :, None]), graph.input(b))
    return graph.apply("ReduceMax", sums, graph.constant([1]), keepdims=0)


BUILDERS: dict[str, Callable[..., str]] = {
    "matmul": lambda graph, a, b: graph.apply("MatMul", graph.input(a), graph.input(b)),
    "linear_gelu": linear_gelu,
    "attention": attention,
    "softmax": lambda graph, x: graph.apply("Softmax", graph.input(x)),
    "max_plus": max_plus,
}


def contender(work: Workload, arrays: Sequence[np.ndarray]) -> Contender:
    graph = Graph()
    if work.convolution is not None:
        return graph.contender(graph.conv(graph.input(arrays[0]), arrays[1], **work.convolution))
    return graph.contender(BUILDERS[work.name](graph, *arrays))


def resnet18(weights: dict[str, np.ndarray], images: np.ndarray) -> Contender:
    graph = Graph()

    def layer(x: str, conv: str, norm: str, stride: int = 1) -> str:
        w = weights[f"{conv}.weight"]
        names = (f"{norm}.{name}" for name in ("weight", "bias", "running_mean", "running_var"))
        statistics = [graph.constant(weights[name]) for name in names]
        return graph.apply("BatchNormalization", graph.conv(x, w, stride, w.shape[2] // 2), *statistics)

    x = graph.apply("Relu", layer(graph.input(images), "conv1", "bn1", 2))
    x = graph.apply("MaxPool", x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    for name in (f"layer{stage}.{n}" for stage in (1, 2, 3, 4) for n in (0, 1)):
        shrinks = f"{name}.downsample.0.weight" in weights
        y = graph.apply("Relu", layer(x, f"{name}.conv1", f"{name}.bn1", 2 if shrinks else 1))
        y = layer(y, f"{name}.conv2", f"{name}.bn2")
        shortcut = layer(x, f"{name}.downsample.0", f"{name}.downsample.1", 2) if shrinks else x
        x = graph.apply("Relu", graph.apply("Add", y, shortcut))
    features = graph.apply("Flatten", graph.apply("GlobalAveragePool", x))
    classifier = graph.constant(weights["fc.weight"]), graph.constant(weights["fc.bias"])
    return graph.contender(graph.apply("Gemm", features, *classifier, transB=1))
