"""The files that complete a saved model (its card, its tokenizer and the import shim), and pushing them."""

import logging
from collections.abc import Sequence
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple, cast

from huggingface_hub import CommitInfo, create_repo, file_exists
from transformers import AutoFeatureExtractor, AutoImageProcessor, AutoTokenizer, PreTrainedConfig

from ..backbones.ngrams.model import NgramModel
from ..hub.card import CARD_FILE, HUB_ID, model_card
from ..hub.files import find_file
from ..hub.staging import staged
from ..hub.upload import upload
from .config import MixedRadixConfig
from .keywords import Options
from .network import MixedRadixNetwork, Processor

logger = logging.getLogger(__name__)

SHIM = "modeling_mixradix"
SHIM_FILE = f"{SHIM}.py"


class ProcessorKind(NamedTuple):
    auto_class: type[AutoTokenizer | AutoImageProcessor | AutoFeatureExtractor]
    files: tuple[str, ...]
    """Any of these shows that one was saved. Saving always writes the first."""


PROCESSORS = {
    "text": ProcessorKind(AutoTokenizer, ("tokenizer_config.json", "tokenizer.json")),
    "image": ProcessorKind(AutoImageProcessor, ("preprocessor_config.json",)),
    "audio": ProcessorKind(AutoFeatureExtractor, ("preprocessor_config.json",)),
}


def write_shim(model_class: type[MixedRadixNetwork], config: MixedRadixConfig, directory: Path) -> None:
    """Let `trust_remote_code=True` import the plugin. The saved model holds none of its code."""
    # A user's subclass cannot be imported from the plugin, so the shim names its nearest base that can.
    name = next(base.__name__ for base in model_class.__mro__ if base.__module__.startswith("hf_mixradix."))
    config.auto_map = {"AutoConfig": f"{SHIM}.MixedRadixConfig", model_class.auto_model.__name__: f"{SHIM}.{name}"}
    (directory / SHIM_FILE).write_text(
        f'"""This model needs the hf_mixradix plugin, installed from its source folder or git URL."""\n\n'
        f"from hf_mixradix import MixedRadixConfig, {name}  # noqa: F401\n"
    )


def source_processor(model: MixedRadixNetwork) -> Processor | None:
    """Return the tokenizer or processor that the model was trained with or saved with, or None."""
    if model.processing_class is not None or not model.name_or_path:
        return model.processing_class
    if model.source_snapshot is None:
        return _processor_in(model.name_or_path, model.modality, **model.source_options)
    with model.source_snapshot.restored() as folder:
        return _processor_in(str(folder), model.modality)


def processor_to_save(model: MixedRadixNetwork) -> Processor | None:
    """Return what is saved with a model. N-grams are of no use without their own tokenizer, so that always is."""
    if isinstance(model.backbone, NgramModel) and model.source_snapshot is not None:
        return source_processor(model)
    return model.processing_class


def _processor_in(source: str, modality: str, **hub: Any) -> Processor | None:
    kind = PROCESSORS[modality]
    # Without any of its files, AutoTokenizer would make an empty tokenizer from the model type.
    if not any(find_file(source, name, **hub) for name in kind.files):
        return None
    return kind.auto_class.from_pretrained(source, **hub)


def push_saved(model: MixedRadixNetwork, folder: Path, files: list[str], repo_id: str, **options: Any) -> CommitInfo:
    """Upload the `files` that a save wrote into `folder`, with the card and a tokenizer or processor, and no others."""
    private = options.pop("private", None)
    repo_id = create_repo(repo_id, private=private, token=options.get("token"), exist_ok=True).repo_id
    processor = _processor_to_push(model, folder, repo_id, options)
    with staged(folder) as staging:
        write_card(model, staging, repo_id)
        if processor is not None:
            processor.save_pretrained(staging)
        added_files = [str(path.relative_to(staging)) for path in staging.rglob("*")]
    options.setdefault("commit_message", "Upload model")
    return upload(folder, repo_id, allow_patterns=[*files, *added_files], **options)


def _processor_to_push(model: MixedRadixNetwork, folder: Path, repo_id: str, options: Options) -> Processor | None:
    """Return the model's own processor or the folder's; failing those its source's, unless the repository has one."""
    if model.processing_class:
        return model.processing_class
    processor = _processor_in(str(folder), model.modality)
    if processor is not None:
        return processor
    path_in_repo = PurePosixPath(options.get("subfolder") or "", PROCESSORS[model.modality].files[0])
    if file_exists(repo_id, str(path_in_repo), token=options.get("token"), revision=options.get("revision")):
        return None
    processor = source_processor(model)
    if processor is None:
        logger.warning("No tokenizer or processor is known for this model; push yours to %s as well.", repo_id)
    return processor


def write_card(model: MixedRadixNetwork, directory: Path, name: str, tags: Sequence[str] = (), **details: Any) -> None:
    """Write the model card into a staging folder, whose commit keeps a card that the user has edited.

    Args:
        name: The folder or Hub id that users will load the model by.
        **details: Further arguments of `model_card`.
    """
    config = model.config
    if Path(name).is_absolute():
        name = Path(name).name  # The rest is private, and the folder may be shared.
    base_model = None
    if config.base_model_name and HUB_ID.fullmatch(config.base_model_name):
        base_model = config.base_model_name
    backbone = base_model or cast(PreTrainedConfig, config.backbone_config).model_type
    labels = config.names.names if config.names else ()
    details = {
        "training": model.trained_with,
        "calibration": model.calibration,
        "reads_ids": model.can_generate() and model.processing_class is None and not config.hard_negatives,
        "base_model": base_model,
        "tags": [*tags, *(model.model_tags or ())],
        **details,
    }
    card = model_card(model.head, name, model.task, backbone, labels, model.fitted.metrics, **details)
    (directory / CARD_FILE).write_text(card, "utf-8")
