"""`convert` and `export`."""

from pathlib import Path
from typing import Any

import transformers
from transformers import AutoConfig, AutoTokenizer

from ..hub.staging import staged
from ..models.checkpoint import check_backbone_loaded
from ..models.saving import source_processor
from ..serving.export import example_inputs, export_folder, export_onnx
from ..serving.inputs import prepare_tokenizer
from ..serving.predictor import load_model
from ..tables.reading import InputTable
from ..tasks import MixedRadixConfig
from ..tasks.conversion import from_flat
from .predictor import quiet_libraries


def convert_model(source: str, output_dir: Path, calibration: InputTable | None, agreement: float) -> str:
    """Convert and save the model, and return the report."""
    quiet_libraries()
    config = AutoConfig.from_pretrained(source)
    stock_class: Any = getattr(transformers, (config.architectures or [""])[0], None)
    if isinstance(config, MixedRadixConfig) or stock_class is None or stock_class.main_input_name != "input_ids":
        raise ValueError(
            f"{source} is not a stock text model; convert image and audio models with hf_mixradix.from_flat"
        )
    texts = [row.text for row in calibration if row.text.strip()] if calibration else None
    flat, info = stock_class.from_pretrained(source, output_loading_info=True)
    check_backbone_loaded(flat, flat.parameters(), info, source)
    tokenizer = AutoTokenizer.from_pretrained(source)
    prepare_tokenizer(tokenizer, flat.base_model)
    model = from_flat(flat, texts, agreement=agreement, tokenizer=tokenizer)
    with staged(output_dir) as staging:
        model.save_pretrained(staging)
        tokenizer.save_pretrained(staging)
    return f"Saved {output_dir}. {model.conversion_report}"


def export_model(source: str, output_dir: Path | None, output_file: Path | None, top_k: int) -> None:
    quiet_libraries()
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
