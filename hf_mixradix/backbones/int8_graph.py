"""BERT's layers as an ONNX Runtime session whose products are in int8.

Each token's activations get a scale of their own, so a text's result does not depend on the rest of its batch, as it
does after ONNX Runtime's own `quantize_dynamic`. The graph takes texts of one length, and so needs no mask.
"""

import functools
import os
from typing import cast

import numpy as np
import torch
from numpy.typing import NDArray
from onnx import NodeProto, TensorProto, helper, numpy_helper
from torch import Tensor, nn
from transformers.models.bert.modeling_bert import BertLayer, BertOutput, BertSelfAttention, BertSelfOutput

from .int8_weights import INT8_MAX, quantized_rows

# From its import on, ONNX Runtime reports its use to Microsoft unless this is set.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

from onnxruntime import InferenceSession, SessionOptions

INPUT = "embeddings"
ZERO_POINT = 128
OPSETS = {"": 18, "com.microsoft": 1}
IR_VERSION = 9
MICROSOFT_OPERATORS = ("BiasGelu", "MatMulIntegerToFloat", "MultiHeadAttention")

# Tuned on all-MiniLM-L6-v2, where it takes a third off the error of the features.
SMOOTHING = 0.75
"""Before rounding, a channel is scaled by this power of its weights' norm. Those with outliers have small weights."""
MIN_CHANNEL_NORM = 0.01
"""As a share of the mean."""

Operand = str | Tensor | NDArray[np.generic] | np.generic
"""The name of a node's output, or a constant."""


class _Graph:
    """Collects the nodes of a graph with one input, whose output is that of its last node."""

    def __init__(self) -> None:
        self.nodes: list[NodeProto] = []
        self.constants: list[TensorProto] = []

    def add(self, operator: str, *operands: Operand, **attributes: float) -> str:
        output = f"value_{len(self.nodes)}"
        domain = "com.microsoft" if operator in MICROSOFT_OPERATORS else ""
        node = helper.make_node(operator, list(map(self._name, operands)), [output], domain=domain)
        node.attribute.extend(helper.make_attribute(name, value) for name, value in attributes.items())
        self.nodes.append(node)
        return output

    def _name(self, operand: Operand) -> str:
        if isinstance(operand, str):
            return operand
        values = operand.numpy(force=True) if isinstance(operand, Tensor) else np.asarray(operand)
        self.constants.append(numpy_helper.from_array(values, f"constant_{len(self.constants)}"))
        return self.constants[-1].name

    def session(self) -> InferenceSession:
        """Return a session with no threads of its own, which a forked process can therefore go on using."""
        given = helper.make_tensor_value_info(INPUT, TensorProto.FLOAT, None)
        result = helper.make_tensor_value_info(self.nodes[-1].output[0], TensorProto.FLOAT, None)
        graph = helper.make_graph(self.nodes, "layers", [given], [result], self.constants)
        opsets = [helper.make_opsetid(domain, version) for domain, version in OPSETS.items()]
        model = helper.make_model(graph, opset_imports=opsets, ir_version=IR_VERSION)
        options = SessionOptions()
        options.intra_op_num_threads = 1
        options.enable_mem_pattern = False  # It would keep a plan for each shape.
        # That fusion's kernel takes twenty times as long as the nodes that it replaces.
        slow_fusions = ["SkipLayerNormFusion"]
        return InferenceSession(
            model.SerializeToString(), options, ["CPUExecutionProvider"], disabled_optimizers=slow_fusions
        )


@torch.no_grad()
def int8_session(layers: list[BertLayer]) -> InferenceSession:
    """Return a session from `[texts, length, hidden]` embeddings, named `INPUT`, to the last hidden states."""
    graph = _Graph()
    states = INPUT
    for layer in layers:
        context = _attention(graph, states, cast(BertSelfAttention, layer.attention.self))
        states = _residual(graph, context, states, layer.attention.output)
        widening = layer.intermediate.dense
        (inner,) = _products(graph, states, [widening], smoothed_for=widening)
        inner = graph.add("BiasGelu", inner, widening.bias)
        states = _residual(graph, inner, states, layer.output)
    return graph.session()


def _attention(graph: _Graph, states: str, attention: BertSelfAttention) -> str:
    projections = [attention.query, attention.key, attention.value]
    products = _products(graph, states, projections, smoothed_for=attention.value)
    biases = torch.cat([projection.bias for projection in projections])
    return graph.add("MultiHeadAttention", *products, biases, num_heads=attention.num_attention_heads)


def _residual(graph: _Graph, inner: str, states: str, output: BertOutput | BertSelfOutput) -> str:
    (product,) = _products(graph, inner, [output.dense])
    total = graph.add("Add", graph.add("Add", product, output.dense.bias), states)
    norm = output.LayerNorm
    return graph.add("LayerNormalization", total, norm.weight, norm.bias, epsilon=norm.eps)


def _products(graph: _Graph, states: str, linears: list[nn.Linear], smoothed_for: nn.Linear | None = None) -> list[str]:
    """Round the states to 8 bits, and multiply them by each layer's weights. The biases are left to the caller."""
    channel_scales = torch.ones(())
    if smoothed_for is not None:
        norms = smoothed_for.weight.norm(dim=0)
        channel_scales = (norms / norms.mean()).nan_to_num(1.0).clamp_min(MIN_CHANNEL_NORM) ** SMOOTHING
        states = graph.add("Mul", states, channel_scales)
    largest = graph.add("ReduceMax", graph.add("Abs", states), np.array([-1]))
    token_scales = graph.add("Mul", largest, np.float32(1 / INT8_MAX))
    codes = _rounded(graph, graph.add("Div", states, token_scales))

    signed = _signed_products_are_exact()
    products = [_integer_product(graph, codes, linear.weight / channel_scales, signed) for linear in linears]
    return [graph.add("Mul", product, token_scales) for product in products]


def _rounded(graph: _Graph, values: str) -> str:
    return graph.add("QuantizeLinear", values, np.float32(1), np.uint8(ZERO_POINT))


def _integer_product(graph: _Graph, codes: str, weight: Tensor, signed: bool) -> str:
    """Multiply `_rounded` values by an `[outputs, inputs]` weight, which is rounded to int8 or else to uint8."""
    weight_codes, scales = quantized_rows(weight)
    zero_point: np.generic = np.int8(0)
    if not signed:
        weight_codes = (weight_codes.int() + ZERO_POINT).to(torch.uint8)
        zero_point = np.uint8(ZERO_POINT)
    operands = (codes, weight_codes.T, np.float32(1), scales, np.uint8(ZERO_POINT), zero_point)
    return graph.add("MatMulIntegerToFloat", *operands)


@functools.cache
def _signed_products_are_exact() -> bool:
    """Without VNNI, x86 adds pairs of uint8 x int8 products in 16 bits, which saturate. With it, uint8 is slower."""
    size = 64
    graph = _Graph()
    _integer_product(graph, _rounded(graph, INPUT), torch.ones(size, size), signed=True)
    (products,) = graph.session().run(None, {INPUT: np.full((size, size), INT8_MAX, np.float32)})
    return np.allclose(products, size * INT8_MAX)
