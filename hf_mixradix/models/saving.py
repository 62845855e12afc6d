"""The files beside the weights that make a saved model complete: the card, the tokenizer and the import shim."""

import logging
from collections.abc import Sequence
from pathlib import Path, PurePosixPath
from typing import Any

from huggingface_hub import create_repo, file_exists
from transformers import AutoFeatureExtractor, AutoImageProcessor, AutoTokenizer

from ..hub.card import CARD_FILE, HUB_ID, model_card
from ..hub.files import find_file
from ..hub.staging import staged
from ..hub.upload import upload
from .config import MixedRadixConfig
from .network import MixedRadixNetwork, Processor

logger = logging.getLogger(__name__)

SHIM = "modeling_mixradix"
SHIM_FILE = f"{SHIM}.py"
PROCESSORS: dict[str, tuple[Any, str]] = {
    "text": (AutoTokenizer, "tokenizer_config.json"),
    "image": (AutoImageProcessor, "preprocessor_config.json"),
    "audio": (AutoFeatureExtractor, "preprocessor_config.json"),
}


def write_shim(model_class: type[MixedRadixNetwork], config: MixedRadixConfig, directory: Path) -> None:
    """Let `trust_remote_code=True` import the plugin. The saved model holds none of its code."""
    name = next(base.__name__ for base in model_class.__mro__ if base.__module__.startswith("hf_mixradix."))
    config.auto_map = {"AutoConfig": f"{SHIM}.MixedRadixConfig", model_class.auto_model.__name__: f"{SHIM}.{name}"}
    (directory / SHIM_FILE).write_text(
        f'"""This model needs the hf_mixradix plugin, installed from its source folder or git URL."""\n\n'
        f"from hf_mixradix import MixedRadixConfig, {name}  # noqa: F401\n"
    )


def source_processor(model: MixedRadixNetwork) -> Processor | None:
    """Return the tokenizer or processor that the model was trained with or loaded beside, or None."""
    if model.processing_class is not None or not model.name_or_path:
        return model.processing_class
    return _processor_in(model.name_or_path, model.modality, **model.source_options)


def _processor_in(source: str, modality: str, **hub: Any) -> Any:
    auto_class, file = PROCESSORS[modality]
    # Without any of its files, AutoTokenizer would make an empty tokenizer from the model type.
    names = (file, "tokenizer.json") if modality == "text" else (file,)
    return auto_class.from_pretrained(source, **hub) if any(find_file(source, name, **hub) for name in names) else None


def push_saved(model: MixedRadixNetwork, folder: Path, files: list[str], repo_id: str, **options: Any) -> Any:
    """Upload the `files` that a save wrote into `folder`, with the card and a tokenizer or processor, and no others."""
    token, revision, subfolder = (options.get(name) for name in ("token", "revision", "subfolder"))
    repo_id = create_repo(repo_id, private=options.pop("private", None), token=token, exist_ok=True).repo_id
    processor = model.processing_class or _processor_in(str(folder), model.modality)
    theirs = PurePosixPath(subfolder or "", PROCESSORS[model.modality][1])
    if processor is None and not file_exists(repo_id, str(theirs), token=token, revision=revision):
        processor = source_processor(model)
        if processor is None:
            logger.warning("No tokenizer or processor is known for this model; push yours to %s as well.", repo_id)
    with staged(folder) as staging:
        write_card(model, staging, repo_id)
        if processor is not None:
            processor.save_pretrained(staging)
        files = [*files, *(str(path.relative_to(staging)) for path in staging.rglob("*"))]
    return upload(folder, repo_id, allow_patterns=files, **{"commit_message": "Upload model", **options})


def write_card(model: MixedRadixNetwork, directory: Path, name: str, tags: Sequence[str] = (), **details: Any) -> None:
    """Write the card of a model to be loaded as `name` into a staging folder, whose commit spares an edited card."""
    config, base = model.config, model.config.base_model_name
    name = Path(name).name if Path(name).is_absolute() else name  # The rest is private, and the folder may be shared.
    base = base if base and HUB_ID.fullmatch(base) else None
    backbone, labels = base or config.backbone_config.model_type, config.names.names if config.names else ()
    details = {"base_model": base, "tags": [*tags, *(model.model_tags or ())], **details}
    details = {"training": model.trained_with, "calibration": model.calibration, **details}
    card = model_card(model.head, name, model.task, backbone, labels, model.fitted.metrics, **details)
    (directory / CARD_FILE).write_text(card, "utf-8")
