"""The configuration: a backbone's config, the head's options, and label names kept in a file of their own."""

import dataclasses
import math
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar, cast

from transformers import CONFIG_MAPPING, AutoConfig, PreTrainedConfig

from ..backbones.ngrams.model import usual_options
from ..backbones.pooling import POOLINGS
from ..codes.planner import whole_number
from ..heads.head import resolve_taxonomy
from ..heads.options import MULTI_LABEL, OPTION_NAMES, PROBLEM_TYPES, HeadOptions, plan_head
from ..hub.adapters import lend_peft_defaults
from .code_book import BOOK_FILE, CodeBook
from .names import NAMES_FILE, IdToLabel, LabelNames, LabelToId, ListedLabels, listed

FORMAT_VERSION = 3
OLD_FITTED_KEYS = ("calibration", "doubt", "unseen_shares")
"""What format 2 kept in the config. Loading moves it to the model's record; see `migrations`."""
LABEL_KEYS = ("num_labels", "id2label", "label2id")
BOOK_KEYS = ("code_book", "label_texts", "label_parents")
MAX_REPEATS = 4096
"""Layers, blocks or experts in a saved backbone. Building millions would hang before any weight is read."""
_REPEATS = re.compile(r"(^|_)(n|num)_(\w+_)?(layers?|blocks|experts|stages)$|^\w+coder_layers$|^depths?$")


class MixedRadixConfig(PreTrainedConfig, HeadOptions):
    """Takes `backbone_config`, the fields below and those of `HeadOptions`.

    The labels are given by `label_names`, `id2label`, `num_labels` or `label_shape`. `label_texts` and
    `label_parents` describe them: each is a list in the order of the names, or a mapping by name.
    """

    model_type = "mixradix"
    sub_configs: ClassVar[dict[str, Any]] = {"backbone_config": AutoConfig}
    keys_to_ignore_at_inference: ClassVar[list[str]] = ["axis_losses", "label_losses", "cache"]

    format_version: int = FORMAT_VERSION
    backbone_config: Any = None
    backbone_class: str | None = None
    """The Transformers class that the backbone is built as. The default is `AutoModel`'s."""
    base_model_name: str | None = None
    output_layer: str | None = None
    """For a converted model: the backbone's layer that the head replaces."""
    tied_embedding: str | None = None
    """The backbone's weight that is also the label rows."""
    pooling: str | None = None
    """One of `POOLINGS`, or several joined by `+` to concatenate them. `none` predicts at every position."""
    prompt: dict[str, Any] | None = None
    """Token `ids` to put in each text `after` so many special tokens, and whether their positions are `pooled`."""
    dense_layers: list[dict[str, Any]] | None = None
    """The arguments of each `Dense` layer between pooling and the head."""
    hidden_size: int | None = None
    """The width of the backbone's features. The default is measured."""
    ngrams: bool | None = None
    """Whether the head also reads the text's n-grams, which are chosen from the training rows."""
    ngram_sizes: dict[str, Any] | None = None
    freeze_batch_norm: bool | None = None
    """Whether training leaves BatchNorm's statistics alone, as by default for a new tree on a trained backbone."""
    num_classes: int | None = None
    label_names_sha256: str | None = None
    label_texts_sha256: str | None = None
    counts_labels: bool = False
    """Whether the head saves how many examples each label had, since it learns from the labels' texts."""
    removed_biases: dict[str, float] | None = None
    """By id, the bias that each removed label had, for when it comes back."""

    def __post_init__(self, **kwargs: Any) -> None:
        if whole_number("format_version", self.format_version, 1) > FORMAT_VERSION:
            raise ValueError(
                f"this model was saved in format {self.format_version}, but this hf_mixradix reads up to format "
                f"{FORMAT_VERSION}; upgrade hf_mixradix"
            )
        self.format_version = FORMAT_VERSION
        for name in OLD_FITTED_KEYS:
            kwargs.pop(name, None)
        if isinstance(self.backbone_config, Mapping):
            self.backbone_config = _backbone_config(self.backbone_config)
        self._take_given_labels()
        if (names := kwargs.pop("label_names", None)) is not None:
            self.label_names = names
        if (count := kwargs.pop("num_labels", None)) is not None:
            if self.label_names_sha256 and count != self.num_classes:
                raise ValueError(f"num_labels is {count}, but there are {self.num_classes} label names")
            self.num_labels = count
        if self.num_classes is None and self.label_shape is not None:
            self.num_labels = math.prod(self.label_shape)
        for name in BOOK_KEYS:
            if (value := kwargs.pop(name, None)) is not None:
                setattr(self, name, value)
        # The base class would walk `id2label`, and would reset a live backbone's attention.
        kwargs.setdefault("attn_implementation", getattr(self.backbone_config, "_attn_implementation", None))
        kwargs.setdefault("experts_implementation", {})  # Likewise its experts' kernel; this names no change.
        count = self.num_classes
        super().__post_init__(**kwargs)
        self.num_classes = count
        self.check()

    def __setattr__(self, name: str, value: Any) -> None:
        """Pass a backbone's own setting, such as `pad_token_id`, on to it: here nothing would read it."""
        backbone = vars(self).get("backbone_config") if vars(self).get("_post_init_done") else None
        ours = name.startswith("_") or name in (*self.__dataclass_fields__, *LABEL_KEYS, "auto_map")
        if (
            isinstance(backbone, PreTrainedConfig)
            and name in vars(backbone)
            and (not ours or name == "output_hidden_states")
        ):
            setattr(backbone, name, value)
        super().__setattr__(name, value)

    def check(self) -> None:
        """Raise a ValueError for a setting that no model can be built from."""
        self.pooling = "first" if self.pooling == "cls" else self.pooling
        if self.pooling not in (None, "none") and not set(str(self.pooling).split("+")) <= set(POOLINGS) - {"none"}:
            raise ValueError(f"pooling is {self.pooling!r}, but must be one of {', '.join(POOLINGS)}")
        if self.problem_type not in PROBLEM_TYPES:
            raise ValueError(f"problem_type is {self.problem_type!r}, but must be {' or '.join(PROBLEM_TYPES[1:])}")
        if self.ngrams not in (None, True, False):
            raise ValueError(f"ngrams is {self.ngrams!r:.60}, but must be True or False")
        if self.num_classes is not None:
            options = resolve_taxonomy(HeadOptions(**self.head_options()), self.num_classes)[0]
            plan_head(self.head_input_size, self.num_classes, options)

    @property
    def head_input_size(self) -> int:
        return (self.hidden_size or self.rank or 1) + (self.ngram_options["width"] if self.ngrams else 0)

    @property
    def ngram_options(self) -> dict[str, Any]:
        """Those of the n-grams beside the backbone. Once built, they keep their width, whatever labels are added."""
        usual = usual_options(self.problem_type == MULTI_LABEL, self.num_classes or 0)
        return {"width": usual["hidden_size"], "dropout": usual["dropout"], **(self.ngram_sizes or {})}

    def head_options(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in OPTION_NAMES}

    def adopt(self, options: HeadOptions) -> None:
        """Record the options that a head was built with, including the radices and defaults that it chose."""
        for name in OPTION_NAMES:
            value = getattr(options, name)
            setattr(self, name, list(value) if isinstance(value, tuple) else value)

    @property
    def num_labels(self) -> int:
        """It is None until labels are given, and so never in a model's config."""
        return cast(int, self.num_classes)

    @num_labels.setter
    def num_labels(self, count: int | None) -> None:
        if count is not None and not (self.label_names_sha256 and count == self.num_classes):
            self.num_classes = whole_number("num_labels", count, 2)
            self._names: LabelNames | None = None
            self.label_names_sha256 = None

    @property
    def names(self) -> LabelNames | None:
        """The names, read on first use if only config.json has been loaded."""
        if getattr(self, "_names", None) is None and self.label_names_sha256:
            self.load_names(str(self.name_or_path))
        return getattr(self, "_names", None)

    @property
    def names_check(self) -> int:
        return int((self.label_names_sha256 or "0")[:15], 16)

    def load_names(self, source: str, **hub_options: Any) -> None:
        if getattr(self, "_names", None) is None and self.label_names_sha256:
            names = LabelNames.load(source, self.label_names_sha256, **hub_options)
            if len(names.names) != self.num_classes:
                raise ValueError(f"{NAMES_FILE} has {len(names.names)} labels, but config.json has {self.num_classes}")
            self._names = names
        if getattr(self, "_book", None) is None and self.label_texts_sha256:
            self._book: CodeBook | None = CodeBook.load(source, self.label_texts_sha256, **hub_options)

    @property
    def code_book(self) -> CodeBook:
        if getattr(self, "_book", None) is None and self.label_texts_sha256:
            self.load_names(str(self.name_or_path))
        return getattr(self, "_book", None) or CodeBook()

    @code_book.setter
    def code_book(self, book: CodeBook) -> None:
        self._book, self.label_texts_sha256 = (book, book.digest) if book.texts or book.parents else (None, None)

    @property
    def label_texts(self) -> Mapping[str, str] | None:
        """Texts by name. Assigning adds to them, or replaces those of the same names."""
        return self.code_book.view("texts")

    @label_texts.setter
    def label_texts(self, texts: Any) -> None:
        self.code_book = self.code_book.updated(self._described("label_texts"), texts=texts)

    @property
    def label_parents(self) -> Mapping[str, str] | None:
        """Parents' names by name."""
        return self.code_book.view("parents")

    @label_parents.setter
    def label_parents(self, parents: Any) -> None:
        self.code_book = self.code_book.updated(self._described("label_parents"), parents=parents)

    def _described(self, argument: str) -> Iterable[str]:
        if self.num_classes is None:
            raise ValueError(f"{argument} needs the labels that it describes; pass label_names= too")
        return self.labels_by_id.values()

    @property
    def label_names(self) -> Sequence[str] | None:
        return None if self.names is None else list(self.names.names)

    @label_names.setter
    def label_names(self, names: Any) -> None:
        if names is not None:
            names = names if isinstance(names, LabelNames) else LabelNames(names)
            if getattr(self, "_book", None) and len(names.names) == self.num_classes:  # They are being renamed.
                self.code_book = self.code_book.renamed(dict(zip(self.labels_by_id.values(), names.names, strict=True)))
            self.num_classes = whole_number("the number of label_names", len(names.names), 2)
        self._names, self.label_names_sha256 = names, names and names.digest

    @property
    def labels_by_id(self) -> IdToLabel:
        """`id2label` as a view, which costs nothing at any number of labels."""
        return IdToLabel(self.num_labels, self.names)

    @property  # type: ignore[misc]
    def id2label(self) -> Any:
        ready = getattr(self, "_post_init_done", False) and self.num_classes is not None
        return listed(self.num_labels, self.names, by_name=False) if ready else None

    @id2label.setter
    def id2label(self, mapping: Mapping[Any, str] | None) -> None:
        mapping = mapping.view if isinstance(mapping, ListedLabels) else mapping  # type: ignore[assignment]
        if isinstance(mapping, IdToLabel) and mapping.names is None:
            self.__dict__["_given"] = len(mapping)
        elif mapping is not None:
            self.__dict__["_given"] = LabelNames.from_mapping(mapping)
        self._take_given_labels()

    @property  # type: ignore[misc]
    def label2id(self) -> Any:
        ready = getattr(self, "_post_init_done", False) and self.num_classes is not None
        return listed(self.num_labels, self.names, by_name=True) if ready else None

    @label2id.setter
    def label2id(self, mapping: Any) -> None:
        if mapping is not None and not isinstance(mapping, LabelToId | ListedLabels):
            # Beside an `id2label` with repeated names, it holds only one id of each.
            known = self.__dict__.get("_given") or self.__dict__.get("_names")
            if not (isinstance(known, LabelNames) and known.repeated and mapping.keys() == known.ids.keys()):
                self.id2label = {index: name for name, index in mapping.items()}

    def _take_given_labels(self) -> None:
        # `id2label` is assigned before this class's own fields, whose defaults would overwrite it.
        if "label_names_sha256" in self.__dict__ and (given := self.__dict__.pop("_given", None)) is not None:
            setattr(self, "num_labels" if isinstance(given, int) else "label_names", given)

    def get_text_config(self, decoder: bool | None = None, encoder: bool | None = None) -> PreTrainedConfig:
        return self if self.backbone_config is None else self.backbone_config.get_text_config(decoder, encoder)

    def to_dict(self) -> dict[str, Any]:
        output = super().to_dict()
        lend_peft_defaults(getattr(self.backbone_config, "model_type", None), self.model_type)
        output.pop("_names", None)
        output.pop("_book", None)
        for key in (*LABEL_KEYS, "_name_or_path", "auto_map") if output.get("backbone_config") else ():
            output["backbone_config"].pop(key, None)
        return output

    def to_diff_dict(self) -> dict[str, Any]:
        # Defaults are written too, so that a later change of default cannot change a saved model.
        return {key: value for key, value in self.to_dict().items() if key != "_name_or_path"}

    def to_json_file(self, json_file_path: str | os.PathLike[str], use_diff: bool = True) -> None:
        """Also write the label names beside it. Every stock way of saving or pushing a config comes through here."""
        if self.names is not None:
            Path(json_file_path).with_name(NAMES_FILE).write_bytes(self.names.to_bytes())
        if self.label_texts_sha256:
            Path(json_file_path).with_name(BOOK_FILE).write_bytes(self.code_book.to_bytes())
        super().to_json_file(json_file_path, use_diff)

    @classmethod
    def register_for_auto_class(cls, auto_class: Any = None) -> None:
        """Do nothing: Transformers would copy this source file into every saved model."""


LOSS_WEIGHTS = ("class_weights", "axis_weights")
SETTINGS = {field.name for field in dataclasses.fields(MixedRadixConfig)}
SETTINGS -= {field.name for field in dataclasses.fields(PreTrainedConfig)}
SETTINGS |= {*LABEL_KEYS, *BOOK_KEYS, "label_names", "problem_type"}
"""The keywords of `from_pretrained` and `from_backbone` that belong in the config."""


def split_options(options: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any], dict[str, Any]]:
    """Return the config's settings, the head's loss weights, and the rest."""
    settings = {name: value for name, value in options.items() if name in SETTINGS and value is not None}
    weights = {name: value for name, value in options.items() if name in LOSS_WEIGHTS}
    return settings, weights, {name: options[name] for name in options if name not in (*SETTINGS, *LOSS_WEIGHTS)}


def _backbone_config(saved: Mapping[str, Any]) -> PreTrainedConfig:
    model_type = str(saved.get("model_type"))
    if model_type not in CONFIG_MAPPING:
        raise ValueError(
            f"the backbone's model_type is {model_type!r}, which Transformers does not know; upgrade Transformers, "
            "or register a custom backbone with AutoConfig.register and AutoModel.register"
        )
    return CONFIG_MAPPING[model_type](**_bounded(saved))


def _bounded(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return a backbone's saved settings without its labels, refusing counts that no real model has."""
    for key, value in settings.items():
        for count in value if isinstance(value, list) else [value]:
            if isinstance(count, int) and count > MAX_REPEATS and _REPEATS.search(str(key)):
                raise ValueError(f"config.json gives the backbone {key}={count}, past the limit of {MAX_REPEATS}")
    kept = {key: value for key, value in settings.items() if key not in LABEL_KEYS}
    return {key: _bounded(value) if isinstance(value, dict) else value for key, value in kept.items()}
