"""Checking a checkpoint against the model it is loaded into, so that a wrong or damaged one is named and refused."""

import logging
from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypedDict

from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file
from torch import Tensor, nn

from ..heads.migrations import OLD_STATUS_SIZE
from ..heads.options import MULTI_LABEL, OPTION_NAMES
from ..hub.damage import check_values
from ..hub.files import weights_file
from .config import MixedRadixConfig

logger = logging.getLogger(__name__)

STATUS = "classifier.status"
ADJUSTABLE = ("beam_width", "hard_negatives", "label_smoothing", "neighbour_smoothing")
"""Head options that may differ from a checkpoint's."""
TRAINING_ONLY = ("masked_spec_embed", "mask_token")
"""Backbone weights that checkpoints often lack, and that predictions never use."""


class LoadingInfo(TypedDict):
    """The entries that are used here of what `output_loading_info=True` returns."""

    missing_keys: Collection[str]
    mismatched_keys: Collection[tuple[str, Sequence[int], Sequence[int]]]
    """Each is a name and two shapes."""


class SavedTensor(NamedTuple):
    file: str
    shape: list[int]


def differences(config: MixedRadixConfig, saved: Mapping[str, Any]) -> list[str]:
    """Describe each way in which `config` asks for another head than the `saved` config.json holds."""
    found = []
    for name in ("num_classes", "hidden_size", *OPTION_NAMES):
        value = getattr(config, name)
        saved_value = saved.get(name)
        if value is None or name in ADJUSTABLE:
            continue
        if name == "problem_type" and MULTI_LABEL not in (value, saved_value):  # None also means single-label.
            continue
        if isinstance(value, tuple):
            value = list(value)
        if value != saved_value:
            argument = "num_labels" if name == "num_classes" else name
            found.append(f"{argument} is {value!r:.60}, but the checkpoint has {saved_value!r}")
    if config.ngrams is not None and config.ngrams != bool(saved.get("ngrams")):
        found.append(f"ngrams is {config.ngrams}, but the checkpoint has {not config.ngrams}")
    return found


def saved_shapes(files: Sequence[str]) -> dict[str, SavedTensor]:
    """Return each saved tensor's file and shape, from the files' headers."""
    tensors = {}
    for file in files:
        try:
            with safe_open(file, "pt") as weights:
                for name in weights.keys():  # noqa: SIM118
                    tensors[name] = SavedTensor(file, weights.get_slice(name).get_shape())
        except (SafetensorError, OSError) as error:
            raise ValueError(f"{file} is missing, truncated or damaged: {error}") from error
    return tensors


def has_old_status(saved: Mapping[str, SavedTensor]) -> bool:
    """Whether the head's status is in the form that formats 1 and 2 saved."""
    return STATUS in saved and saved[STATUS].shape == [OLD_STATUS_SIZE]


def check_weight_files(model: nn.Module, files: Sequence[str]) -> None:
    """Refuse files that do not fit the model or that hold damaged values, before any tensor is allocated."""
    saved = saved_shapes(files)
    _check_shapes(model, saved, files)
    mapped = {name: tensor for file in files for name, tensor in load_file(file).items()}
    check_values(mapped, lambda name: saved[name].file, unbounded_buffers(model))


def check_loaded_values(model: nn.Module, info: LoadingInfo, source: str, **hub: Any) -> None:
    """Refuse damaged values in a model whose files could not be checked before it was loaded."""
    not_loaded = _not_loaded(info)  # These may hold anything.
    loaded = {name: tensor for name, tensor in model.state_dict(keep_vars=True).items() if name not in not_loaded}
    check_values(loaded, lambda name: weights_file(source, name, **hub), unbounded_buffers(model))


def unbounded_buffers(model: nn.Module, prefix: str = "") -> set[str]:
    """Return the names of a backbone's buffers that may be infinite, as masks and clipping bounds are."""
    names: set[str] = set()
    for module_name, module in model.named_modules(prefix=prefix.removesuffix("."), remove_duplicate=False):
        holds_statistics = hasattr(module, "running_var")
        if not holds_statistics and not type(module).__module__.startswith("hf_mixradix."):
            names.update(name for name, _ in module.named_buffers(module_name, recurse=False))
    return names


def _not_loaded(info: LoadingInfo) -> set[str]:
    return {*info["missing_keys"], *(mismatch[0] for mismatch in info["mismatched_keys"])}


def _check_shapes(model: nn.Module, saved: Mapping[str, SavedTensor], files: Sequence[str]) -> None:
    expected = _expected_tensors(model, saved)
    location = files[0] if len(files) == 1 else Path(files[0]).parent

    # Tied weights are stored once, under any of their names. The ties may be only declared so far, or already made.
    tied_to = getattr(model, "all_tied_weights_keys", {})
    saved_sources = {tied_to.get(name, name) for name in saved}
    saved_tensor_ids = {id(tensor) for name, tensor in expected.items() if name in saved}

    for name in sorted(expected, key=_is_placement_table, reverse=True):  # A fault in that table is named first.
        tensor = expected[name]
        if name in saved and saved[name].shape != list(tensor.shape):
            raise ValueError(
                f"{saved[name].file} does not match config.json (its radices, labels or sizes): {name} has shape "
                f"{saved[name].shape}, where the config needs {list(tensor.shape)}"
            )
        is_saved = id(tensor) in saved_tensor_ids or tied_to.get(name, name) in saved_sources
        if not is_saved and tensor.numel() > 0:
            what = "its placement table" if _is_placement_table(name) else "a weight"
            raise ValueError(f"{location} lacks {what}, {name}; without it the model would predict wrong labels")


def _expected_tensors(model: nn.Module, saved: Mapping[str, SavedTensor]) -> dict[str, Tensor]:
    """Return the model's tensors, except those whose shapes the checkpoint decides."""
    expected = model.state_dict(keep_vars=True)
    if has_old_status(saved):
        del expected[STATUS]
    ngram_sizes = getattr(model.config, "ngram_sizes", None) or {}
    if ngram_sizes.get("tokens", 1) == 1:  # N-grams that are not yet fitted take the checkpoint's sizes.
        return {name: tensor for name, tensor in expected.items() if not name.startswith("beside.")}
    return expected


def _is_placement_table(name: str) -> bool:
    return ".layout." in name


def check_backbone_loaded(model: nn.Module, used: Iterable[nn.Parameter], info: LoadingInfo, source: str) -> None:
    """Refuse a backbone if one of its `used` weights was not in its checkpoint."""
    not_loaded = _not_loaded(info)
    used = set(used)
    left_random = [name for name, parameter in model.named_parameters() if name in not_loaded and parameter in used]
    needed = [name for name in left_random if not name.endswith(TRAINING_ONLY)]
    if needed:
        raise ValueError(
            f"{source} lacks {len(needed)} backbone weight(s), such as {needed[0]}, which would be left random. "
            "If you want that, load the backbone yourself and use from_backbone"
        )
    if left_random:
        logger.warning("%s lacks %s, which only training uses; it starts random.", source, ", ".join(left_random))
