"""Reading a saved PEFT adapter, and attaching it to a model only if every weight matches."""

import json
import shutil
import sys
from collections.abc import Collection
from pathlib import Path
from typing import TYPE_CHECKING, Any

from torch import Tensor, nn
from transformers.utils import ADAPTER_CONFIG_NAME, ADAPTER_SAFE_WEIGHTS_NAME, ADAPTER_WEIGHTS_NAME

from .damage import check_values
from .files import find_file
from .mapping import unmap

if TYPE_CHECKING:
    from peft import PeftModel

DESCRIPTION = "description"
"""The name of the buffer in an adapter's head that holds the model's config and label names, as JSON bytes."""
BASE_FILE = "adapter_base.json"
"""Maps a Hub repository's id to its adapter's true base model. See `copy_with_repo_as_base`."""
PREFIX = "base_model.model."
"""PEFT puts this before the name of every weight that it saves."""


def read_description(data: Tensor) -> dict[str, Any]:
    """Parse a `DESCRIPTION` buffer."""
    return json.loads(data.cpu().numpy().tobytes())


def register_peft_defaults(backbone_type: str | None, model_type: str) -> None:
    """Register the default target modules of `backbone_type` under `model_type` too, if PEFT has been imported.

    PEFT calls `config.to_dict()` and then looks the defaults up by its `model_type`, so call this from `to_dict`.
    """
    constants = sys.modules.get("peft.utils.constants")
    if constants is None:
        return
    for name, defaults in vars(constants).items():
        if name.startswith("TRANSFORMERS_MODELS_TO_") and name.endswith("_MODULES_MAPPING"):
            defaults.pop(model_type, None)  # These may be another backbone's.
            if backbone_type in defaults:
                defaults[model_type] = defaults[backbone_type]


def check_all_loaded(missing: Collection[str], unexpected: Collection[str], source: object) -> None:
    """Refuse an adapter whose weights do not all match. PEFT would only warn, and then give the base model's scores."""
    if unexpected:
        problem = f"has no place for {min(unexpected)}"
    elif missing:
        problem = f"needs {min(missing)}, which is not there"
    else:
        return
    raise ValueError(
        f"the adapter {source} does not fit this model, which {problem}; "
        "load the adapter itself with from_pretrained, in the class of the task that it was trained for"
    )


class SavedAdapter:
    """The config and weights of an adapter in a folder or on the Hub.

    Args:
        **hub: Any of `HUB_OPTIONS`.
    """

    def __init__(self, source: str, **hub: Any) -> None:
        from peft import PeftConfig, load_peft_weights

        self.source = source
        self.hub = {name: value for name, value in hub.items() if value}
        self.config = PeftConfig.from_pretrained(source, **self.hub)
        self.weights: dict[str, Tensor] = load_peft_weights(source, device="cpu", **self.hub)
        unmap(self.weights.values())
        check_values(self.weights, self._file_of)

        base_file = find_file(source, BASE_FILE, **self.hub)
        if base_file is not None:
            true_bases = json.loads(base_file.read_bytes())
            named_base = self.config.base_model_name_or_path
            self.config.base_model_name_or_path = true_bases.get(named_base, named_base)

    def _file_of(self, name: str) -> str:
        is_safetensors = find_file(self.source, ADAPTER_SAFE_WEIGHTS_NAME, **self.hub) is not None
        return f"{ADAPTER_SAFE_WEIGHTS_NAME if is_safetensors else ADAPTER_WEIGHTS_NAME} in {self.source}"

    @property
    def description(self) -> dict[str, Any] | None:
        """The config and label names that are saved with a mixed-radix head, or None if the adapter holds no such."""
        data = self.weights.get(f"{PREFIX}classifier.{DESCRIPTION}")
        return None if data is None else read_description(data)

    @property
    def is_stock(self) -> bool:
        """Whether it was trained on a stock Transformers model, and not on one of this package's."""
        if self.description is not None:
            return False
        names = [name.removeprefix(PREFIX) for name in self.weights if name.startswith(PREFIX)]
        return any(not name.startswith(("backbone.", "dense.")) for name in names)

    @property
    def stock_labels(self) -> int | None:
        """The number of labels of the stock classifier that it holds, or None if it holds none."""
        head_prefixes = (f"{PREFIX}classifier.", f"{PREFIX}score.")
        matrices = [
            name
            for name in self.weights
            if name.startswith(head_prefixes) and name.endswith(".weight") and ".lora_" not in name
        ]
        if not matrices:
            return None
        output_layer = max(matrices)  # In a head of two layers, `out_proj` sorts after `dense`.
        return len(self.weights[output_layer])

    def attach(self, model: nn.Module, trainable: bool = False) -> "PeftModel":
        """Return `model` with this adapter on it."""
        from peft import PeftModel

        options = {"is_trainable": trainable, **self.hub}
        try:
            adapted = PeftModel.from_pretrained(model, self.source, config=self.config, **options)
        except KeyError as error:
            check_all_loaded(missing=error.args, unexpected=(), source=self.source)
            raise
        # The weights are loaded a second time, since only this call reports the keys that did not match.
        result = adapted.load_adapter(self.source, "default", **options)
        check_all_loaded(result.missing_keys, result.unexpected_keys, self.source)
        return adapted


def copy_with_repo_as_base(folder: Path, copy: Path, repo_id: str) -> None:
    """Copy an adapter's folder for upload, naming `repo_id` as its base model and keeping the true one in `BASE_FILE`.

    For an adapter on the Hub, the Auto classes and pipelines choose the class by the base model's config. A plain
    backbone's config would give a stock class, where the repository's own config gives this package's.
    """
    shutil.copytree(folder, copy, ignore=shutil.ignore_patterns("checkpoint-*"), dirs_exist_ok=True)
    config = json.loads((folder / ADAPTER_CONFIG_NAME).read_bytes())
    true_base = config["base_model_name_or_path"]
    if true_base == repo_id:
        return
    config["base_model_name_or_path"] = repo_id
    (copy / BASE_FILE).write_text(json.dumps({repo_id: true_base}))
    (copy / ADAPTER_CONFIG_NAME).write_text(json.dumps(config, indent=2))
