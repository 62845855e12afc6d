"""The files beside the weights that make a saved model complete: the card, the tokenizer and the import shim."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from huggingface_hub import file_exists
from transformers import AutoFeatureExtractor, AutoImageProcessor, AutoTokenizer

from ..hub.card import CARD_FILE, HUB_ID, is_edited, model_card
from ..hub.files import find_file
from .network import MixedRadixNetwork

logger = logging.getLogger(__name__)

SHIM = "modeling_mixradix"
SHIM_FILE = f"{SHIM}.py"
PROCESSORS: dict[str, tuple[Any, str]] = {
    "text": (AutoTokenizer, "tokenizer_config.json"),
    "image": (AutoImageProcessor, "preprocessor_config.json"),
    "audio": (AutoFeatureExtractor, "preprocessor_config.json"),
}


def write_shim(model: MixedRadixNetwork, directory: Path) -> None:
    """Let `trust_remote_code=True` import the plugin. The saved model holds none of its code."""
    name = next(base.__name__ for base in type(model).__mro__ if base.__module__.startswith("hf_mixradix."))
    model.config.auto_map = {"AutoConfig": f"{SHIM}.MixedRadixConfig", model.auto_model.__name__: f"{SHIM}.{name}"}
    (directory / SHIM_FILE).write_text(
        f'"""This model needs the hf_mixradix plugin, installed from its source folder or git URL."""\n\n'
        f"from hf_mixradix import MixedRadixConfig, {name}  # noqa: F401\n"
    )


def source_processor(model: MixedRadixNetwork) -> Any:
    """Return the tokenizer or processor that the model was trained with or loaded beside, or None."""
    if model.processing_class is not None or not model.name_or_path:
        return model.processing_class
    auto_class, file = PROCESSORS[model.modality]
    # Without any of its files, AutoTokenizer would make an empty tokenizer from the model type.
    names = (file, "tokenizer.json") if model.modality == "text" else (file,)
    if not any(find_file(model.name_or_path, name) for name in names):
        return None
    return auto_class.from_pretrained(model.name_or_path)


def add_processor(model: MixedRadixNetwork, directory: Path, repo_id: str, **hub: Any) -> None:
    """Put a tokenizer or processor in an upload, unless the model was given none and the repository has one."""
    if model.processing_class is None and file_exists(repo_id, PROCESSORS[model.modality][1], **hub):
        return
    if (processor := source_processor(model)) is None:
        logger.warning("No tokenizer or processor is known for this model; push yours to %s as well.", repo_id)
    else:
        processor.save_pretrained(directory)


def write_card(model: MixedRadixNetwork, directory: Path, name: str, tags: Sequence[str] = (), **details: Any) -> None:
    """Write the card of a model to be loaded as `name`, unless the folder has one that the user wrote or edited."""
    config, base = model.config, model.config.base_model_name
    base = base if base and HUB_ID.fullmatch(base) else None
    backbone, labels = base or config.backbone_config.model_type, config.names.names if config.names else ()
    details = {"base_model": base, "tags": [*tags, *(model.model_tags or ())], **details}
    if not is_edited(path := directory / CARD_FILE):
        path.write_text(model_card(model.head, name, model.task, backbone, labels, model.results, **details), "utf-8")
