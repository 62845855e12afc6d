"""Exporting a backbone and its top-k search as one graph, with dynamic batch and length."""

import copy
import importlib.util
import inspect
import os
from collections.abc import Iterable, Mapping

import torch
from torch import Tensor, nn

from .heads.head import MixedRadixClassificationHead
from .heads.tree.grouping import with_grouped_tables
from .models.base import MixedRadixModel

OUTPUT_NAMES = ("top_log_probs", "top_labels")
FIXED_SIZE_INPUTS = ("pixel_values", "input_features", "features")


def _top_k_module(model: nn.Module, names: Iterable[str], k: int) -> nn.Module:
    extra = {"use_cache": False} if "use_cache" in getattr(model, "input_names", ()) else {}

    def forward(**inputs: Tensor) -> tuple[Tensor, Tensor]:
        output = model(**inputs, **extra, top_k=k)
        return output.top_log_probs, output.top_labels

    # The exporter matches dynamic shapes to named parameters, and cannot see into `**inputs`.
    parameters = [inspect.Parameter(name, inspect.Parameter.POSITIONAL_OR_KEYWORD) for name in names]
    forward.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    module = nn.Module()
    module.model, module.forward = model, forward
    return module.eval()


def _widened(tensor: Tensor) -> Tensor:
    if tensor.dtype not in (torch.bfloat16, torch.float16):
        return tensor
    return nn.Parameter(tensor.float(), tensor.requires_grad) if isinstance(tensor, nn.Parameter) else tensor.float()


def _export(model: nn.Module, example: Mapping[str, Tensor], top_k: int, widen: bool) -> torch.export.ExportedProgram:
    if model.training:
        raise ValueError("the model is in training mode, and its dropout would be exported; call model.eval() first")
    # The exporter would fix a dimension of size 1.
    inputs = {name: torch.cat([tensor, tensor]) for name, tensor in example.items() if name != "labels"}
    free = torch.export.Dim.AUTO
    shapes = {name: {0: free} if name in FIXED_SIZE_INPUTS else {0: free, 1: free} for name in inputs}
    with torch.no_grad():
        model = with_grouped_tables(model, top_k)
        if widen:  # In a copy: `float()` would change the weights that are shared with the caller's model.
            model = copy.deepcopy(model, {id(t): _widened(t) for t in (*model.parameters(), *model.buffers())})
            inputs = {name: _widened(tensor) for name, tensor in inputs.items()}
        return torch.export.export(_top_k_module(model, inputs, top_k), (), inputs, dynamic_shapes=shapes)


def export_program(
    model: MixedRadixModel | MixedRadixClassificationHead, example: Mapping[str, Tensor], top_k: int = 5
) -> torch.export.ExportedProgram:
    """Return a program that takes `example`'s keywords and gives `(top_log_probs, top_labels)`.

    Args:
        model: A model, or a bare head, whose one input is `features`.
        example: A batch of inputs. Its batch size, and a text's or a waveform's length, stay free.
    """
    return _export(model, example, top_k, widen=False)


def export_onnx(
    model: MixedRadixModel | MixedRadixClassificationHead,
    path: str | os.PathLike[str],
    example: Mapping[str, Tensor],
    top_k: int = 5,
) -> None:
    """Write `export_program`'s graph as ONNX. Weights past 2 GB go into a second file, `path` + ".data".

    A bf16 or fp16 model is written in fp32, inputs included: ONNX Runtime's CPU kernels lack those types.
    """
    if importlib.util.find_spec("onnxscript") is None:
        raise ImportError("ONNX export needs an extra: in the hf_mixradix source folder, run pip install '.[onnx]'")
    program = torch.onnx.export(_export(model, example, top_k, widen=True), output_names=OUTPUT_NAMES, verbose=False)
    assert program is not None
    program.save(path)
