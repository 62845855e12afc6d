"""Exporting a backbone and its top-k search as one graph, with dynamic batch and length."""

import copy
import importlib.util
import inspect
import json
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from tokenizers import Tokenizer
from torch import Tensor, nn

from ..heads.head import MixedRadixClassificationHead
from ..heads.torch_utils import evaluating
from ..heads.tree.grouping import with_grouped_tables
from ..hub.staging import holds_weights, staged
from ..models.saving import source_processor
from ..tasks.base import MixedRadixModel
from .inputs import prepare_tokenizer

OUTPUT_NAMES = ("top_log_probs", "top_labels")
FIXED_SIZE_INPUTS = ("pixel_values", "input_features", "features")


def _top_k_module(model: Any, names: Iterable[str], k: int, to_decide: bool) -> nn.Module:
    extra = {"use_cache": False} if "use_cache" in getattr(model, "input_names", ()) else {}

    def forward(**inputs: Tensor) -> tuple[Tensor, Tensor]:
        if to_decide:  # A fixed beam misses some of the probability, so its scores would pass thresholds too easily.
            features = model.encode(inputs)[0]
            log_probs, labels = model.head.topk(features, k, exact=model.head.plan.has_rows)
            return log_probs.masked_fill(features.abs().amax(1, keepdim=True) == 0, -torch.inf), labels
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


def _export(
    model: nn.Module, example: Mapping[str, Tensor], top_k: int, widen: bool, to_decide: bool = False
) -> torch.export.ExportedProgram:
    if model.training:
        raise ValueError("the model is in training mode, and its dropout would be exported; call model.eval() first")
    # The exporter would fix a dimension of size 1.
    inputs = {name: torch.cat([tensor, tensor]) for name, tensor in example.items() if name != "labels"}
    free = torch.export.Dim.AUTO
    shapes = {name: {0: free} if name in FIXED_SIZE_INPUTS else {0: free, 1: free} for name in inputs}
    with torch.no_grad():
        model = model if to_decide else with_grouped_tables(model, top_k)
        if widen:  # In a copy: `float()` would change the weights that are shared with the caller's model.
            model = copy.deepcopy(model, {id(t): _widened(t) for t in (*model.parameters(), *model.buffers())})
            inputs = {name: _widened(tensor) for name, tensor in inputs.items()}
        return torch.export.export(_top_k_module(model, inputs, top_k, to_decide), (), inputs, dynamic_shapes=shapes)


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
    _write_onnx(model, path, example, top_k)


def _write_onnx(
    model: nn.Module, path: Any, example: Mapping[str, Tensor], top_k: int, to_decide: bool = False
) -> None:
    if importlib.util.find_spec("onnxscript") is None:
        raise ImportError("ONNX export needs an extra: in the hf_mixradix source folder, run pip install '.[onnx]'")
    program = torch.onnx.export(
        _export(model, example, top_k, True, to_decide), output_names=OUTPUT_NAMES, verbose=False
    )
    assert program is not None
    program.save(path)


def example_inputs(model: MixedRadixModel, processor: Any) -> dict[str, Tensor]:
    if processor is None:
        raise ValueError(
            f"{model.name_or_path or 'the model'} has no tokenizer or processor; save one beside it, or give "
            "export_folder one as processor="
        )
    if model.modality == "audio":
        rate = processor.sampling_rate
        return model.backbone_inputs(processor(np.ones(rate), sampling_rate=rate, return_tensors="pt"))
    blank = "an example of some words" if model.modality == "text" else np.zeros((224, 224, 3), np.uint8)
    return model.backbone_inputs(processor(blank, return_tensors="pt"))


def export_folder(
    model: MixedRadixModel, folder: str | os.PathLike[str], processor: Any = None, top_k: int = 5
) -> None:
    """Write all that a server needs: model.onnx, the tokenizer or processor, labels.json and thresholds.json.

    Args:
        processor: The default is the one that the model was trained or saved with.
        top_k: It is raised to the number of labels that a decision looks at.
    """
    if holds_weights(Path(folder)):
        raise ValueError(f"{folder} holds a saved model, whose tokenizer would be replaced; choose another folder")
    processor, calibration = source_processor(model) if processor is None else processor, model.calibration
    example, config = example_inputs(model, processor), model.config
    top_k = min(max(top_k, calibration.top_k if calibration else 1), model.head.num_labels)
    labels = {
        "names": config.names and list(config.names.names),
        "texts": dict(config.label_texts or {}),
        "parents": dict(config.label_parents or {}),
    }
    thresholds: dict[str, Any] = {"multi_label": model.head.plan.multi_label, "levels": []}
    if calibration:
        thresholds |= {name: getattr(calibration, name) for name in ("rows", "confidence", "top_k")}
        thresholds["levels"] = [level._asdict() for level in calibration.levels]
    with staged(Path(folder)) as staging, evaluating(model):
        _write_onnx(model, staging / "model.onnx", example, top_k, to_decide=calibration is not None)
        processor.save_pretrained(staging)
        if hasattr(processor, "backend_tokenizer"):
            _standalone(processor, model).save(str(staging / "tokenizer.json"))
        (staging / "labels.json").write_text(json.dumps(labels))
        (staging / "thresholds.json").write_text(json.dumps(thresholds, indent=1))


def _standalone(tokenizer: Any, model: MixedRadixModel) -> Tokenizer:
    """Return a tokenizer that needs no settings from Transformers, which sets them anew for each call."""
    prepare_tokenizer(tokenizer, model.backbone.base_model)
    saved = json.loads(tokenizer.backend_tokenizer.to_str())
    backend = Tokenizer.from_str(json.dumps(saved | {"added_tokens": []} if tokenizer.split_special_tokens else saved))
    backend.enable_truncation(tokenizer.model_max_length, direction=tokenizer.truncation_side)
    backend.enable_padding(pad_id=tokenizer.pad_token_id, pad_token=tokenizer.pad_token)
    return backend
