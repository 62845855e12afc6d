"""Exporting a backbone and its top-k search as one graph, with dynamic batch size and length."""

import copy
import functools
import importlib.util
import inspect
import json
import os
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import torch
from tokenizers import Tokenizer
from torch import Tensor, nn
from torch.export import ExportedProgram
from transformers import PreTrainedTokenizerBase, TokenizersBackend

from ..backbones.ngrams.tokenizer import NgramTokenizer, leading_space
from ..fitting.cascade import cascaded
from ..fitting.decisions import hierarchy_hash
from ..fitting.rulings import title_label
from ..heads.head import MixedRadixClassificationHead
from ..heads.tree.grouping import with_grouped_tables
from ..hub.staging import holds_weights, staged
from ..models.hub_kernels import without_hub_kernels
from ..models.network import Processor
from ..models.rulings import TITLE, StoredRulings, key_of
from ..models.saving import source_processor
from ..tasks.base import MixedRadixModel
from .inputs import prepared_copy
from .ngram_graph import with_packed_ngrams

OUTPUT_NAMES = ("top_log_probs", "top_labels")
FIXED_SIZE_INPUTS = ("pixel_values", "input_features", "features")
"""Only the batch size of these is dynamic. Any other input has a dynamic length too."""
EXAMPLE_TEXT = "an example of some words"
EXAMPLE_IMAGE_SHAPE = (224, 224, 3)

Exportable: TypeAlias = MixedRadixModel | MixedRadixClassificationHead
Inputs: TypeAlias = Mapping[str, Tensor]
Ranker: TypeAlias = Callable[[Any, Inputs, int], tuple[Tensor, Tensor]]
"""What a graph computes: from a model, its inputs and k, to `[batch, k]` log-probabilities and labels."""


def export_program(model: Exportable, example: Inputs, top_k: int = 5) -> ExportedProgram:
    """Return a program that takes `example`'s keywords and gives `(top_log_probs, top_labels)`.

    Args:
        model: A model, or a bare head, whose one input is `features`.
        example: A batch of inputs. Its batch size, and a text's or a waveform's length, stay dynamic.
    """
    return _trace(_for_search(model, top_k), example, top_k, _rank_by_search)


def export_onnx(model: Exportable, path: str | os.PathLike[str], example: Inputs, top_k: int = 5) -> None:
    """Write `export_program`'s graph as ONNX. Weights past 2 GB go into a second file, `path` + ".data".

    A bf16 or fp16 model is written in fp32, inputs included: ONNX Runtime's CPU kernels lack those types.
    """
    _write_onnx(_for_search(model, top_k), path, example, top_k, _rank_by_search)


def export_folder(
    model: MixedRadixModel, folder: str | os.PathLike[str], processor: Processor | None = None, top_k: int = 5
) -> None:
    """Write all that a server needs: model.onnx, the tokenizer or processor, labels.json and thresholds.json.

    Args:
        processor: The default is the one that the model was trained or saved with.
        top_k: It is raised to the number of labels that a decision looks at.
    """
    if holds_weights(Path(folder)):
        raise ValueError(f"{folder} holds a saved model, whose tokenizer would be replaced; choose another folder")
    if processor is None:
        processor = source_processor(model)
    if isinstance(processor, PreTrainedTokenizerBase):
        processor = prepared_copy(processor, model.backbone.base_model)
    example = example_inputs(model, processor)
    calibration = model.calibration
    if calibration is not None:
        top_k = max(top_k, calibration.top_k)
    top_k = min(max(top_k, 1), model.head.num_labels)
    evaluating = _sharing_copy(model).eval()  # Other threads may be using the caller's model.

    with staged(Path(folder)) as staging:
        if calibration is None:
            export_onnx(evaluating, staging / "model.onnx", example, top_k)
        else:
            rank = functools.partial(_rank_for_decisions, margin=calibration.cascade_margin)
            _write_onnx(evaluating, staging / "model.onnx", example, top_k, rank)
        assert processor is not None  # `example_inputs` has refused that.
        processor.save_pretrained(staging)
        if isinstance(processor, TokenizersBackend):
            _standalone_tokenizer(processor).save(str(staging / "tokenizer.json"))
        (staging / "labels.json").write_text(json.dumps(_labels_json(model)))
        (staging / "thresholds.json").write_text(json.dumps(_thresholds_json(model), indent=1))


def example_inputs(model: MixedRadixModel, processor: Any) -> dict[str, Tensor]:
    """Return a batch of one made-up input, from the tokenizer or processor of the model's modality."""
    if processor is None:
        raise ValueError(
            f"{model.name_or_path or 'the model'} has no tokenizer or processor; save one beside it, or give "
            "export_folder one as processor="
        )
    if model.modality == "audio":
        one_second = np.ones(processor.sampling_rate)
        batch = processor(one_second, sampling_rate=processor.sampling_rate, return_tensors="pt")
    elif model.modality == "text":
        batch = processor(EXAMPLE_TEXT, return_tensors="pt")
    else:
        batch = processor(np.zeros(EXAMPLE_IMAGE_SHAPE, np.uint8), return_tensors="pt")
    return model.backbone_inputs(batch)


def _labels_json(model: MixedRadixModel) -> dict[str, object]:
    config = model.config
    return {
        "names": config.label_names,
        "texts": dict(config.label_texts or {}),
        "parents": dict(config.label_parents or {}),
        "rulings": _title_rulings(model) | config.code_book.rulings,
    }


def _title_rulings(model: MixedRadixModel) -> StoredRulings:
    book = model.config.code_book
    if book.contested_titles is None:
        return {}
    labels = {title: title_label(model, owners) for title, owners in book.names_by_title.items()}
    names = model.config.labels_by_id
    return {key_of(title): [TITLE, names[label]] for title, label in labels.items() if label is not None}


def _thresholds_json(model: MixedRadixModel) -> dict[str, object]:
    calibration = model.calibration
    multi_label = model.head.plan.multi_label
    if calibration is None:
        return {"multi_label": multi_label, "levels": []}
    levels = calibration.levels
    if calibration.hierarchy not in (None, hierarchy_hash(model)):  # They were found for other parents.
        levels = [level._replace(parent_threshold=None, parent_coverage=0.0) for level in levels]
    return {
        "multi_label": multi_label,
        "levels": [level._asdict() for level in levels],
        "rows": calibration.rows,
        "confidence": calibration.confidence,
        "top_k": calibration.top_k,
    }


def _standalone_tokenizer(tokenizer: TokenizersBackend) -> Tokenizer:
    """Return a backend that holds the settings which Transformers would otherwise pass to it on each call."""
    saved = json.loads(tokenizer.backend_tokenizer.to_str())
    if tokenizer.split_special_tokens:  # The file has no such setting, so it must not know those tokens.
        saved["added_tokens"] = []
    backend = Tokenizer.from_str(json.dumps(saved))
    if isinstance(tokenizer, NgramTokenizer):  # One that was saved earlier has a template that JavaScript misreads.
        backend.post_processor = leading_space()
    backend.enable_truncation(tokenizer.model_max_length, direction=tokenizer.truncation_side)
    backend.enable_padding(pad_id=tokenizer.pad_token_id, pad_token=tokenizer.pad_token)
    return backend


def _rank_by_search(model: Exportable, inputs: Inputs, k: int) -> tuple[Tensor, Tensor]:
    options = {"use_cache": False} if "use_cache" in getattr(model, "input_names", ()) else {}
    output = model(**inputs, **options, top_k=k)
    return output.top_log_probs, output.top_labels


def _rank_for_decisions(model: MixedRadixModel, inputs: Inputs, k: int, margin: float | None) -> tuple[Tensor, Tensor]:
    """A tree scores every label: a fixed beam misses some probability, so it would pass thresholds too easily."""
    features, _ = model.encode(inputs)
    features = cascaded(model, features, margin, exact=True)  # A graph runs its backbone on every text.
    log_probs, labels = model.head.topk(features, k, exact=model.head.plan.has_rows)
    has_no_features = features.abs().amax(1, keepdim=True) == 0
    return log_probs.masked_fill(has_no_features, -torch.inf), labels


def _for_search(model: Exportable, top_k: int) -> nn.Module:
    """Return a copy that shares the model's weights, with its tables laid out for a graph's fixed beam."""
    if model.training:
        raise ValueError("the model is in training mode, and its dropout would be exported; call model.eval() first")
    with torch.no_grad():
        return with_grouped_tables(model, top_k)


def _write_onnx(model: nn.Module, path: str | os.PathLike[str], example: Inputs, top_k: int, rank: Ranker) -> None:
    if importlib.util.find_spec("onnxscript") is None:
        raise ImportError("ONNX export needs an extra: in the hf_mixradix source folder, run pip install '.[onnx]'")
    fp32_example = {name: _to_fp32(tensor) for name, tensor in example.items() if name != "labels"}
    program = _trace(_fp32_copy(model), fp32_example, top_k, rank)
    onnx_program = torch.onnx.export(program, output_names=OUTPUT_NAMES, verbose=False)
    assert onnx_program is not None
    onnx_program.save(path)


def _sharing_copy(model: MixedRadixModel) -> MixedRadixModel:
    """Return a copy that has its own modules, and the model's weights."""
    return copy.deepcopy(model, {id(tensor): tensor for tensor in (*model.parameters(), *model.buffers())})


@torch.no_grad()
def _fp32_copy(model: nn.Module) -> nn.Module:
    """Return a copy that shares what needs no conversion. `float()` would change the caller's weights too."""
    converted = {id(tensor): _to_fp32(tensor) for tensor in (*model.parameters(), *model.buffers())}
    return copy.deepcopy(model, converted)


def _to_fp32(tensor: Tensor) -> Tensor:
    if tensor.dtype not in (torch.bfloat16, torch.float16):
        return tensor
    if isinstance(tensor, nn.Parameter):
        return nn.Parameter(tensor.float(), tensor.requires_grad)
    return tensor.float()


@torch.no_grad()
def _trace(model: nn.Module, example: Inputs, top_k: int, rank: Ranker) -> ExportedProgram:
    # The batch is doubled, since the exporter would fix a dimension of size 1.
    inputs = {name: torch.cat([tensor, tensor]) for name, tensor in example.items() if name != "labels"}
    dynamic = torch.export.Dim.AUTO
    shapes = {name: {0: dynamic} if name in FIXED_SIZE_INPUTS else {0: dynamic, 1: dynamic} for name in inputs}
    graph = _graph_module(with_packed_ngrams(without_hub_kernels(model)), inputs, top_k, rank)
    return torch.export.export(graph, (), inputs, dynamic_shapes=shapes)


def _graph_module(model: nn.Module, input_names: Iterable[str], top_k: int, rank: Ranker) -> nn.Module:
    """Return a module that holds the model's weights, and whose `forward` takes exactly these inputs."""

    def forward(**inputs: Tensor) -> tuple[Tensor, Tensor]:
        return rank(model, inputs, top_k)

    # The exporter matches dynamic shapes to named parameters, and cannot see into `**inputs`.
    parameters = [inspect.Parameter(name, inspect.Parameter.POSITIONAL_OR_KEYWORD) for name in input_names]
    forward.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    module = nn.Module()
    module.model = model
    module.forward = forward
    return module.eval()
