"""Reading a saved PEFT adapter, and attaching it to a model only if every weight finds its place."""

import json
import shutil
import sys
from collections.abc import Collection
from pathlib import Path
from typing import Any

from torch import Tensor, nn
from transformers.utils import ADAPTER_CONFIG_NAME

from .files import find_file

DESCRIPTION = "description"
"""The buffer in an adapter's head that holds the model's config and label names, as JSON bytes."""
BASE_FILE = "adapter_base.json"
PREFIX = "base_model.model."


def read_description(data: Tensor) -> dict[str, Any]:
    return json.loads(data.cpu().numpy().tobytes())


def lend_peft_defaults(backbone_type: str | None, model_type: str) -> None:
    """Give `model_type` the default target modules of a backbone's type, if PEFT is in use.

    PEFT looks them up by the `model_type` in `config.to_dict()`, which it calls just before; that is when to call this.
    """
    constants = sys.modules.get("peft.utils.constants")
    for name, defaults in vars(constants).items() if constants else ():
        if name.startswith("TRANSFORMERS_MODELS_TO_") and name.endswith("_MODULES_MAPPING"):
            defaults.pop(model_type, None)
            if backbone_type in defaults:
                defaults[model_type] = defaults[backbone_type]


def check_all_loaded(missing: Collection[str], unexpected: Collection[str], source: object) -> None:
    """Refuse an adapter that does not fit. PEFT would only warn, and then answer with the base model's scores."""
    if missing or unexpected:
        found = f"has no place for {min(unexpected)}" if unexpected else f"needs {min(missing)}, which is not there"
        raise ValueError(
            f"the adapter {source} does not fit this model, which {found}; "
            "load the adapter itself with from_pretrained, in the class of the task that it was trained for"
        )


class SavedAdapter:
    """The config and weights of the adapter in a folder or on the Hub."""

    def __init__(self, source: str, **hub: Any) -> None:
        from peft import PeftConfig, load_peft_weights

        self.source, self.hub = source, {name: value for name, value in hub.items() if value}
        self.config = PeftConfig.from_pretrained(source, **self.hub)
        self.weights: dict[str, Tensor] = load_peft_weights(source, device="cpu", **self.hub)
        if path := find_file(source, BASE_FILE, **self.hub):
            base = self.config.base_model_name_or_path
            self.config.base_model_name_or_path = json.loads(path.read_bytes()).get(base, base)

    @property
    def description(self) -> dict[str, Any] | None:
        """What our head says of its model, or None if the adapter holds no such head."""
        found = self.weights.get(f"{PREFIX}classifier.{DESCRIPTION}")
        return None if found is None else read_description(found)

    @property
    def is_stock(self) -> bool:
        """Whether it was trained on a stock model, and not on one of ours."""
        names = (name.removeprefix(PREFIX) for name in self.weights if name.startswith(PREFIX))
        return self.description is None and any(not name.startswith(("backbone.", "dense.")) for name in names)

    @property
    def stock_labels(self) -> int | None:
        """The number of labels of the stock classifier that it holds, if it holds one."""
        heads = (f"{PREFIX}classifier.", f"{PREFIX}score.")
        names = [name for name in self.weights if name.startswith(heads) and name.endswith(".weight")]
        last = max((name for name in names if ".lora_" not in name), default=None)
        return None if last is None else len(self.weights[last])

    def attach(self, model: nn.Module, trainable: bool = False) -> Any:
        """Return the `PeftModel` of this adapter on `model`."""
        from peft import PeftModel

        options = {"is_trainable": trainable, **self.hub}
        try:
            adapted = PeftModel.from_pretrained(model, self.source, config=self.config, **options)
        except KeyError as error:
            check_all_loaded(error.args, (), self.source)
            raise
        result = adapted.load_adapter(self.source, "default", **options)  # Only this call says what did not match.
        check_all_loaded(result.missing_keys, result.unexpected_keys, self.source)
        return adapted


def name_as_own_base(folder: Path, copy: Path, repo_id: str) -> None:
    """Copy an adapter's folder for the Hub, with `repo_id` as its base model and the true one in `BASE_FILE`.

    For an adapter on the Hub, the Auto classes and pipelines take the class from the base model's config. A plain
    backbone's would give a stock class, where this repository's own gives ours.
    """
    shutil.copytree(folder, copy, ignore=shutil.ignore_patterns("checkpoint-*"), dirs_exist_ok=True)
    config = json.loads((folder / ADAPTER_CONFIG_NAME).read_bytes())
    if config["base_model_name_or_path"] != repo_id:
        (copy / BASE_FILE).write_text(json.dumps({repo_id: config["base_model_name_or_path"]}))
        (copy / ADAPTER_CONFIG_NAME).write_text(json.dumps(config | {"base_model_name_or_path": repo_id}, indent=2))
