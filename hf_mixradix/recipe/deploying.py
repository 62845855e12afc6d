"""Converting and exporting a saved model, from one folder to another."""

from collections.abc import Sequence
from pathlib import Path

import transformers
from transformers import AutoConfig, AutoTokenizer, PreTrainedModel

from ..hub.staging import staged
from ..models.checkpoint import check_backbone_loaded
from ..models.saving import source_processor
from ..serving.export import example_inputs, export_folder, export_onnx
from ..serving.inputs import prepare_tokenizer
from ..serving.predictor import load_model
from ..tasks import MixedRadixConfig
from ..tasks.base import MixedRadixModel
from ..tasks.conversion import from_flat


def convert_saved_model(
    source: str, output_dir: Path, calibration_texts: Sequence[str] | None, agreement: float
) -> MixedRadixModel:
    """Convert a stock text model with `from_flat`, and save it with its tokenizer."""
    flat = _load_stock_text_model(source)
    tokenizer = AutoTokenizer.from_pretrained(source)
    prepare_tokenizer(tokenizer, flat.base_model)
    model = from_flat(flat, calibration_texts, agreement=agreement, tokenizer=tokenizer)
    model.save_pretrained(output_dir)
    return model


def _load_stock_text_model(source: str) -> PreTrainedModel:
    config = AutoConfig.from_pretrained(source)
    stock_class = getattr(transformers, config.architectures[0], None) if config.architectures else None
    if isinstance(config, MixedRadixConfig) or stock_class is None or stock_class.main_input_name != "input_ids":
        raise ValueError(
            f"{source} is not a stock text model; convert image and audio models with hf_mixradix.from_flat"
        )
    model, loading_info = stock_class.from_pretrained(source, output_loading_info=True)
    check_backbone_loaded(model, model.parameters(), loading_info, source)
    return model


def export_saved_model(source: str, output_dir: Path | None, output_file: Path | None, top_k: int) -> None:
    """Write a folder for ONNX Runtime; or the graph alone, with the label names in a file next to it."""
    model = load_model(source)
    if output_dir:
        export_folder(model, output_dir, top_k=top_k)
    if output_file:
        example = example_inputs(model, source_processor(model))
        with staged(output_file.parent) as staging:
            path = staging / output_file.name
            export_onnx(model, path, example, min(top_k, model.head.num_labels))
            if model.config.names is not None:
                path.with_suffix(".labels.json").write_bytes(model.config.names.to_bytes())
