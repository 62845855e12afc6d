"""The files beside the weights that make a saved model complete on the Hub."""

import logging
from pathlib import Path
from typing import TYPE_CHECKING, Any

from huggingface_hub import file_exists, hf_hub_download
from huggingface_hub.errors import EntryNotFoundError, RevisionNotFoundError
from transformers import AutoFeatureExtractor, AutoImageProcessor, AutoTokenizer
from transformers.utils import cached_file

from ..hub.card import CARD_FILE, is_generated

if TYPE_CHECKING:
    from .base import MixedRadixModel

logger = logging.getLogger(__name__)

SHIM = "modeling_mixradix"
SHIM_FILE = f"{SHIM}.py"
PROCESSORS: dict[str, tuple[Any, str]] = {
    "text": (AutoTokenizer, "tokenizer_config.json"),
    "image": (AutoImageProcessor, "preprocessor_config.json"),
    "audio": (AutoFeatureExtractor, "preprocessor_config.json"),
}


def write_shim(model: "MixedRadixModel", directory: Path) -> None:
    """Let `trust_remote_code=True` import the plugin. The saved model holds none of its code."""
    name = next(base.__name__ for base in type(model).__mro__ if base.__module__.startswith("hf_mixradix."))
    model.config.auto_map = {"AutoConfig": f"{SHIM}.MixedRadixConfig", model.auto_model.__name__: f"{SHIM}.{name}"}
    (directory / SHIM_FILE).write_text(
        f'"""This model needs the hf_mixradix plugin, installed from its source folder or git URL."""\n\n'
        f"from hf_mixradix import MixedRadixConfig, {name}  # noqa: F401\n"
    )


def source_processor(model: "MixedRadixModel") -> Any:
    """Return the tokenizer or processor that the model was trained with or loaded beside, or None."""
    if model.processing_class is not None or not model.name_or_path:
        return model.processing_class
    auto_class, file = PROCESSORS[model.modality]
    # Without any of its files, AutoTokenizer would make an empty tokenizer from the model type.
    names = (file, "tokenizer.json") if model.modality == "text" else (file,)
    if not any(cached_file(model.name_or_path, name, _raise_exceptions_for_missing_entries=False) for name in names):
        return None
    return auto_class.from_pretrained(model.name_or_path)


def add_processor(model: "MixedRadixModel", directory: Path, repo_id: str, token: Any) -> None:
    """Put a tokenizer or processor in an upload, unless the user has already supplied one."""
    file = PROCESSORS[model.modality][1]
    if (directory / file).exists() or (model.processing_class is None and file_exists(repo_id, file, token=token)):
        return
    if (processor := source_processor(model)) is None:
        logger.warning("No tokenizer or processor is known for this model; push yours to %s as well.", repo_id)
    else:
        processor.save_pretrained(directory)


def edited_hub_card(repo_id: str, token: Any, revision: str | None) -> str | None:
    """Return the repository's card, if the user wrote or edited it."""
    try:
        text = Path(hf_hub_download(repo_id, CARD_FILE, token=token, revision=revision)).read_text("utf-8")
    except (EntryNotFoundError, RevisionNotFoundError) as error:
        if isinstance(error, FileNotFoundError):  # The Hub was not reached, so the card may well exist.
            raise
        return None
    return None if is_generated(text) else text
