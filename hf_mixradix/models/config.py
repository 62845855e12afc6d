"""The configuration: a backbone's config, the head's options, and the labels, whose names have their own file."""

import math
import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar, cast

from transformers import AutoConfig, PreTrainedConfig

from ..backbones.ngrams.model import usual_options
from ..backbones.pooling import POOLINGS
from ..codes.planner import whole_number
from ..heads.head import resolve_taxonomy
from ..heads.options import MULTI_LABEL, OPTION_NAMES, PROBLEM_TYPES, HeadOptions, plan_head
from ..hub.adapters import register_peft_defaults
from .backbone_config import read_backbone_config
from .code_book import BOOK_FILE, BOOK_KEYS, EMPTY_BOOK, CodeBook, LabelEntries, read_only
from .names import LABEL_KEYS, NAMES_FILE, IdToLabel, LabelNames, LabelToId, ReadOnlyLabels, label_mapping

FORMAT_VERSION = 3
OLD_FITTED_KEYS = ("calibration", "doubt", "unseen_shares")
"""What format 2 kept in the config. Loading moves it to the model's record; see `migrations`."""
NAMES_CHECK_DIGITS = 15
"""The hexadecimal digits of a digest that fit in an int64."""


class MixedRadixConfig(PreTrainedConfig, HeadOptions):
    """Takes `backbone_config`, the fields below and those of `HeadOptions`.

    The labels are given by `label_names`, `id2label`, `num_labels` or `label_shape`. `label_texts` and
    `label_parents` describe them: each is a list in the order of the names, or a mapping by name.
    """

    model_type = "mixradix"
    sub_configs: ClassVar[dict[str, Any]] = {"backbone_config": AutoConfig}
    keys_to_ignore_at_inference: ClassVar[list[str]] = ["axis_losses", "label_losses", "cache"]

    format_version: int = FORMAT_VERSION
    backbone_config: PreTrainedConfig | None = None
    backbone_class: str | None = None
    """The Transformers class that the backbone is built as. The default is `AutoModel`'s."""
    base_model_name: str | None = None
    output_layer: str | None = None
    """For a converted model: the backbone's layer that the head replaces."""
    tied_embedding: str | None = None
    """The name of the backbone's weight that is tied to the head's label rows."""
    embedding_scale: float = 1.0
    """What the stock input embedding multiplied its rows by, if a table of digits has taken its place."""
    embedding_reads_head: bool = False
    """Whether the input embedding reads the head's table, which is a vocabulary of digits or is compressed."""
    embedding_digit_sizes: list[int] | None = None
    """The `DigitRows.sizes` of a compressed input embedding that has its own table."""
    int8_layers: bool = False
    """Whether `compress` has stored the weights of the backbone's layers in int8."""
    pooling: str | None = None
    """One of `POOLINGS`, or several joined by `+` to concatenate them. `none` predicts at every position."""
    prompt: dict[str, Any] | None = None
    """Its token `ids`, the number of special tokens that it comes `after`, and whether its positions are `pooled`."""
    dense_layers: list[dict[str, Any]] | None = None
    """The arguments of each `Dense` layer between pooling and the head."""
    hidden_size: int | None = None
    """The width of the backbone's features. The default is measured."""
    ngrams: bool | None = None
    """Whether the head takes hybrid features: the backbone's, and those of n-grams from the training texts."""
    ngram_sizes: dict[str, int | list[int]] | None = None
    """See `TokenNgrams.sizes`."""
    freeze_batch_norm: bool | None = None
    """Whether training keeps BatchNorm's statistics fixed. The default for a new tree on a pretrained backbone."""
    num_classes: int | None = None
    """Stores `num_labels`, which the base class would derive from a full `id2label`."""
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
            self.backbone_config = read_backbone_config(self.backbone_config)
        self._pop_label_keywords(kwargs)

        # The base class would reset a live backbone's attention and experts' kernels. An empty dict changes nothing.
        kwargs.setdefault("attn_implementation", getattr(self.backbone_config, "_attn_implementation", None))
        kwargs.setdefault("experts_implementation", {})
        num_classes = self.num_classes
        super().__post_init__(**kwargs)
        self.num_classes = num_classes  # The base class has set its default number of labels.
        self.check()

    def _pop_label_keywords(self, kwargs: dict[str, Any]) -> None:
        """Set the labels from the constructor's keywords, and remove those from `kwargs`."""
        self._apply_pending_labels()
        names = kwargs.pop("label_names", None)
        if names is not None:
            self.label_names = names
        count = kwargs.pop("num_labels", None)
        if count is not None:
            if self.label_names_sha256 and count != self.num_classes:
                raise ValueError(f"num_labels is {count}, but there are {self.num_classes} label names")
            self.num_labels = count
        if self.num_classes is None and self.label_shape is not None:
            self.num_labels = math.prod(self.label_shape)
        for name in BOOK_KEYS:
            value = kwargs.pop(name, None)
            if value is not None:
                setattr(self, name, value)

    def __setattr__(self, name: str, value: object) -> None:
        """Pass a backbone's own setting, such as `pad_token_id`, on to it: here nothing would read it."""
        if self._is_backbone_setting(name):
            setattr(self.backbone_config, name, value)
        super().__setattr__(name, value)

    def _is_backbone_setting(self, name: str) -> bool:
        if not vars(self).get("_post_init_done"):
            return False
        backbone = vars(self).get("backbone_config")
        if not isinstance(backbone, PreTrainedConfig) or name not in vars(backbone):
            return False
        if name == "output_hidden_states":  # Every config has this field, but only the backbone reads it.
            return True
        return not name.startswith("_") and name not in (*self.__dataclass_fields__, *LABEL_KEYS, "auto_map")

    def check(self) -> None:
        """Raise a ValueError for a setting that no model can be built from."""
        if self.pooling == "cls":
            self.pooling = "first"
        if self.pooling not in (None, "none"):
            parts = set(str(self.pooling).split("+"))
            if "none" in parts or not parts.issubset(POOLINGS):
                raise ValueError(f"pooling is {self.pooling!r}, but must be one of {', '.join(POOLINGS)}")
        if self.problem_type not in PROBLEM_TYPES:
            raise ValueError(f"problem_type is {self.problem_type!r}, but must be {' or '.join(PROBLEM_TYPES[1:])}")
        if self.ngrams not in (None, True, False):
            raise ValueError(f"ngrams is {self.ngrams!r:.60}, but must be True or False")
        if self.num_classes is not None:
            options, _ = resolve_taxonomy(HeadOptions(**self.head_options()), self.num_classes)
            plan_head(self.head_input_size, self.num_classes, options)

    # The head.

    @property
    def head_input_size(self) -> int:
        """The width of the head's features. Until the backbone's is measured, it is the least that `check` accepts."""
        backbone_width = self.hidden_size or self.rank or 1
        ngram_width = self.ngram_options["width"] if self.ngrams else 0
        return backbone_width + ngram_width

    @property
    def ngram_options(self) -> dict[str, Any]:
        """The keyword arguments of `TokenNgrams`. Once it is built, it keeps its width whatever labels are added."""
        defaults = usual_options(self.problem_type == MULTI_LABEL, self.num_classes or 0)
        return {"width": defaults["hidden_size"], "dropout": defaults["dropout"], **(self.ngram_sizes or {})}

    def head_options(self) -> dict[str, Any]:
        """Return the keyword arguments of `HeadOptions`."""
        return {name: getattr(self, name) for name in OPTION_NAMES}

    def adopt(self, options: HeadOptions) -> None:
        """Record the options that a head was built with, including the radices and defaults that it chose."""
        for name in OPTION_NAMES:
            value = getattr(options, name)
            setattr(self, name, list(value) if isinstance(value, tuple) else value)

    # The labels and their names.

    @property
    def num_labels(self) -> int:
        """It is None until labels are given, which in a model's config they have been."""
        return cast(int, self.num_classes)

    @num_labels.setter
    def num_labels(self, count: int | None) -> None:
        names_still_fit = self.label_names_sha256 and count == self.num_classes
        if count is None or names_still_fit:
            return
        self.num_classes = whole_number("num_labels", count, 2)
        self._set_names(None)

    @property
    def names(self) -> LabelNames | None:
        """The names, read on first use if only config.json has been loaded."""
        if self._are_names_unread:
            self.load_names(str(self.name_or_path))
        return getattr(self, "_names", None)

    def _set_names(self, names: LabelNames | None) -> None:
        self._names = names
        self.label_names_sha256 = None if names is None else names.digest

    @property
    def _are_names_unread(self) -> bool:
        return getattr(self, "_names", None) is None and bool(self.label_names_sha256)

    @property
    def names_check(self) -> int:
        """The start of the names' digest, as a number that can be saved with the weights; 0 without names."""
        if not self.label_names_sha256:
            return 0
        return int(self.label_names_sha256[:NAMES_CHECK_DIGITS], 16)

    def load_names(self, source: str, **hub_options: Any) -> None:
        """Read the labels' names, texts and parents from the saved model `source`, unless they are here already."""
        if self._are_names_unread:
            names = LabelNames.load(source, str(self.label_names_sha256), **hub_options)
            if len(names.names) != self.num_classes:
                raise ValueError(f"{NAMES_FILE} has {len(names.names)} labels, but config.json has {self.num_classes}")
            self._names = names
        if self._is_book_unread:
            self._book: CodeBook | None = CodeBook.load(source, str(self.label_texts_sha256), **hub_options)

    @property
    def label_names(self) -> Sequence[str] | None:
        """The names in id order. Assigning as many again renames the labels, which keep their texts and parents."""
        return None if self.names is None else list(self.names.names)

    @label_names.setter
    def label_names(self, given: LabelNames | Iterable[str] | None) -> None:
        if given is None:
            self._set_names(None)
            return
        names = given if isinstance(given, LabelNames) else LabelNames(given)
        if getattr(self, "_book", None) is not None and len(names.names) == self.num_classes:
            new_names = dict(zip(self.labels_by_id.values(), names.names, strict=True))
            self.code_book = self.code_book.renamed(new_names)
        self.num_classes = whole_number("the number of label_names", len(names.names), 2)
        self._set_names(names)

    @property
    def labels_by_id(self) -> IdToLabel:
        """`id2label` as a view, which costs nothing at any number of labels."""
        return IdToLabel(self.num_labels, self.names)

    @property  # type: ignore[misc, override]
    def id2label(self) -> Mapping[int, str]:
        return self._label_mapping(by_name=False)

    @id2label.setter
    def id2label(self, given: Mapping[int, str] | Mapping[str, str] | None) -> None:
        mapping: Mapping[Any, Any] | None = given.view if isinstance(given, ReadOnlyLabels) else given
        if isinstance(mapping, IdToLabel) and mapping.names is None:
            vars(self)["_pending_labels"] = len(mapping)
        elif mapping is not None:
            vars(self)["_pending_labels"] = LabelNames.from_mapping(mapping)
        self._apply_pending_labels()

    @property  # type: ignore[misc, override]
    def label2id(self) -> Mapping[str, int]:
        return self._label_mapping(by_name=True)

    @label2id.setter
    def label2id(self, mapping: Mapping[str, int] | Mapping[str, str] | None) -> None:
        if mapping is None or isinstance(mapping, LabelToId | ReadOnlyLabels):
            return
        known = vars(self).get("_pending_labels") or vars(self).get("_names")
        if isinstance(known, LabelNames) and known.repeated and mapping.keys() == known.ids.keys():
            return  # It has only one id for each repeated name, so the `id2label` that came with it says more.
        self.id2label = {int(index): name for name, index in mapping.items()}

    def _label_mapping(self, by_name: bool) -> Any:
        """Return `label2id` or `id2label`; None until `__post_init__` ends, where the base class would walk them."""
        if not getattr(self, "_post_init_done", False) or self.num_classes is None:
            return None
        return label_mapping(self.num_labels, self.names, by_name=by_name)

    def _apply_pending_labels(self) -> None:
        """Apply an assigned `id2label`, once this class's fields exist: the constructor sets their defaults later."""
        if "label_names_sha256" not in vars(self):
            return
        pending = vars(self).pop("_pending_labels", None)
        if isinstance(pending, int):
            self.num_labels = pending
        elif pending is not None:
            self.label_names = pending

    # The labels' texts and parents.

    @property
    def code_book(self) -> CodeBook:
        """The texts and parents, read on first use if only config.json has been loaded."""
        if self._is_book_unread:
            self.load_names(str(self.name_or_path))
        return getattr(self, "_book", None) or EMPTY_BOOK

    @code_book.setter
    def code_book(self, book: CodeBook) -> None:
        is_empty = not (book.texts or book.parents or book.rulings)
        self._book = None if is_empty else book
        self.label_texts_sha256 = None if is_empty else book.digest

    @property
    def _is_book_unread(self) -> bool:
        return getattr(self, "_book", None) is None and bool(self.label_texts_sha256)

    @property
    def label_texts(self) -> Mapping[str, str] | None:
        """Texts by name. Assigning adds to them, or replaces those of the same names."""
        return read_only(self.code_book.texts)

    @label_texts.setter
    def label_texts(self, texts: LabelEntries | None) -> None:
        self.code_book = self.code_book.updated(self._names_for("label_texts"), texts=texts)

    @property
    def label_parents(self) -> Mapping[str, str] | None:
        """Parents' names by name."""
        return read_only(self.code_book.parents)

    @label_parents.setter
    def label_parents(self, parents: LabelEntries | None) -> None:
        self.code_book = self.code_book.updated(self._names_for("label_parents"), parents=parents)

    def _names_for(self, argument: str) -> Iterable[str]:
        if self.num_classes is None:
            raise ValueError(f"{argument} needs the labels that it describes; pass label_names= too")
        return self.labels_by_id.values()

    # Overrides of `PreTrainedConfig`.

    def get_text_config(self, decoder: bool | None = None, encoder: bool | None = None) -> PreTrainedConfig:
        return self if self.backbone_config is None else self.backbone_config.get_text_config(decoder, encoder)

    def to_dict(self) -> dict[str, Any]:
        output = super().to_dict()
        register_peft_defaults(getattr(self.backbone_config, "model_type", None), self.model_type)
        output.pop("_names", None)
        output.pop("_book", None)
        if output.get("backbone_config"):
            for key in (*LABEL_KEYS, "_name_or_path", "auto_map"):
                output["backbone_config"].pop(key, None)
        return output

    def to_diff_dict(self) -> dict[str, Any]:
        # Defaults are written too, so that a later change of default cannot change a saved model.
        return {key: value for key, value in self.to_dict().items() if key != "_name_or_path"}

    def to_json_file(self, json_file_path: str | os.PathLike[str], use_diff: bool = True) -> None:
        """Also write the labels' own files. Every stock way of saving or pushing a config comes through here."""
        if self.names is not None:
            Path(json_file_path).with_name(NAMES_FILE).write_bytes(self.names.to_bytes())
        if self.label_texts_sha256:
            Path(json_file_path).with_name(BOOK_FILE).write_bytes(self.code_book.to_bytes())
        super().to_json_file(json_file_path, use_diff)

    @classmethod
    def register_for_auto_class(cls, auto_class: Any = None) -> None:
        """Do nothing: Transformers would copy this source file into every saved model."""
