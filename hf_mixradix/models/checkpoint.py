"""Checking a checkpoint against the model it is loaded into, so that a wrong or damaged one is named and refused."""

import logging
import math
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from torch import nn

from ..heads.migrations import OLD_STATUS_SIZE
from ..heads.options import MULTI_LABEL, OPTION_NAMES
from .config import MixedRadixConfig

logger = logging.getLogger(__name__)

STATUS = "classifier.status"
ADJUSTABLE = ("beam_width", "label_smoothing", "neighbour_smoothing")
"""Head options that may differ from a checkpoint's."""
TRAINING_ONLY = ("masked_spec_embed", "mask_token")
"""Backbone weights that checkpoints often lack, and that predictions never use."""


def differences(config: MixedRadixConfig, saved: Mapping[str, Any]) -> list[str]:
    """Describe each way in which `config` asks for another head than the `saved` config.json holds."""
    found = []
    for name in ("num_classes", "hidden_size", *(name for name in OPTION_NAMES if name not in ADJUSTABLE)):
        value = getattr(config, name)
        value = list(value) if isinstance(value, tuple) else value
        if name == "problem_type" and MULTI_LABEL not in (value, saved.get(name)):
            continue
        if value is not None and value != saved.get(name):
            shown = "num_labels" if name == "num_classes" else name
            found.append(f"{shown} is {value!r:.60}, but the checkpoint has {saved.get(name)!r}")
    if config.ngrams is not None and config.ngrams != bool(saved.get("ngrams")):
        found.append(f"ngrams is {config.ngrams}, but the checkpoint has {not config.ngrams}")
    return found


def saved_shapes(files: Sequence[str]) -> dict[str, tuple[str, list[int]]]:
    """Return each saved tensor's file and shape, from the files' headers."""
    shapes: dict[str, tuple[str, list[int]]] = {}
    for file in files:
        try:
            with safe_open(file, "pt") as weights:
                shapes |= {name: (file, weights.get_slice(name).get_shape()) for name in weights.keys()}  # noqa: SIM118
        except (SafetensorError, OSError) as error:
            raise ValueError(f"{file} is missing, truncated or damaged: {error}") from error
    return shapes


def has_old_status(shapes: Mapping[str, tuple[str, list[int]]]) -> bool:
    return STATUS in shapes and shapes[STATUS][1] == [OLD_STATUS_SIZE]


def check_weight_files(model: nn.Module, files: Sequence[str]) -> None:
    """Compare the files' headers with the model's tensors, before any is read or allocated."""
    shapes = saved_shapes(files)
    where = files[0] if len(files) == 1 else Path(files[0]).parent
    expected = model.state_dict(keep_vars=True)
    if has_old_status(shapes):
        del expected[STATUS]
    # N-grams that are yet to be chosen take the checkpoint's sizes.
    if (getattr(model.config, "ngram_sizes", None) or {}).get("tokens", 1) == 1:
        expected = {name: tensor for name, tensor in expected.items() if not name.startswith("beside.")}
    # Tied weights are stored once, under any of their names.
    source = getattr(model, "all_tied_weights_keys", {})
    present = {source.get(name, name) for name in shapes}
    shared = {id(tensor) for name, tensor in expected.items() if name in shapes}
    for name, tensor in sorted(expected.items(), key=lambda item: ".layout." not in item[0]):
        if name in shapes and shapes[name][1] != list(tensor.shape):
            raise ValueError(
                f"{shapes[name][0]} does not match config.json (its radices, labels or sizes): {name} has shape "
                f"{shapes[name][1]}, where the config needs {list(tensor.shape)}"
            )
        if id(tensor) not in shared and source.get(name, name) not in present and math.prod(tensor.shape):
            what = "its placement table" if ".layout." in name else "a weight"
            raise ValueError(f"{where} lacks {what}, {name}; without it the model would predict wrong labels")


def check_backbone_loaded(model: nn.Module, used: Iterable[nn.Parameter], info: Mapping[str, Any], source: str) -> None:
    """Refuse a backbone of which a weight in use was not in its checkpoint."""
    absent = {*info["missing_keys"], *(key[0] for key in info["mismatched_keys"])}
    used = set(used)
    random = [name for name, parameter in model.named_parameters() if name in absent and parameter in used]
    needed = [name for name in random if not name.endswith(TRAINING_ONLY)]
    if needed:
        raise ValueError(
            f"{source} lacks {len(needed)} backbone weight(s), such as {needed[0]}, which would be left random. "
            "If you want that, load the backbone yourself and use from_backbone"
        )
    if random:
        logger.warning("%s lacks %s, which only training uses; it starts random.", source, ", ".join(random))
