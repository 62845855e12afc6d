"""A classifier together with its tokenizer or image processor, so that it takes raw texts or images."""

import itertools
import json
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, NotRequired, TypedDict, cast, overload

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from transformers import AutoConfig, PreTrainedTokenizerBase

from ..codes.planner import whole_number
from ..fitting.decisions import Decider, Decision
from ..fitting.int8 import int8_check
from ..fitting.masks import LabelMask, is_per_input, label_mask, masks_by_input
from ..fitting.rulings import Rulings, put_first, rulings_of_texts, under_mask
from ..heads.head import MixedRadixClassificationHead
from ..hub.files import find_file
from ..models.network import Processor
from ..models.saving import source_processor
from ..tasks import MODEL_CLASSES, MixedRadixConfig
from ..tasks.base import MixedRadixModel
from .encoding import Encode, encode, encode_ngrams, estimate, is_plain_ngram_model
from .explaining import explanations
from .inputs import RawInput, image_batches, prepared_copy, text_batches, tokenized

RECORD_FILE = "training_data.json"
"""What the `train` command saw: the columns' names, each label's number of examples, and the held-out accuracy."""
HUB_ID = r"\w[^/]*/[^/]+"

# Chosen by hand.
ROWS_AT_ONCE = 2048
"""The inputs in a block, whose features are held in memory together."""
MASK_BYTES_AT_ONCE = 2**26
"""Blocks are smaller if each input has its own mask, which takes a byte for each label."""


class Prediction(TypedDict):
    label: str
    label_text: NotRequired[str]
    score: float


class Answer(TypedDict):
    decision: NotRequired[Decision]
    ruling: NotRequired[str]
    explanation: NotRequired[list[str]]
    predictions: list[Prediction]


class Shortlists(NamedTuple):
    labels: NDArray[np.int64]
    """`[n, k]` ids, best first. They end in -1 where there are fewer, as for an input that the model cannot read."""
    scores: NDArray[np.float64]
    """Their probabilities."""
    decisions: list[Decision] | None
    rulings: Rulings


def load_model(source: str | os.PathLike[str]) -> MixedRadixModel:
    """Return a saved model, as the class that it was saved from."""
    source = os.fspath(source)
    if not Path(source).exists() and not re.fullmatch(HUB_ID, source):
        raise ValueError(f"there is no folder {source}; give a saved model's folder, or a Hub id such as user/model")
    config = AutoConfig.from_pretrained(source)
    if not isinstance(config, MixedRadixConfig):
        raise ValueError(f"{source} is not a mixed-radix model; make one with `hf-mixradix train` or `convert`")
    auto_classes = getattr(config, "auto_map", {})
    matching = (model_class for model_class in MODEL_CLASSES if model_class.auto_model.__name__ in auto_classes)
    return next(matching, MODEL_CLASSES[0]).from_pretrained(source)


class Predictor:
    """Gives the best labels, and decisions, for texts or for images.

    It keeps nothing that depends on the weights or the labels, so it follows changes to its model. Any number of
    threads may share one.

    Args:
        model: A classifier of whole texts or images; or its folder or Hub id, which is loaded onto the accelerator if
            there is one. One in training mode predicts as in evaluation mode.
        processor: Its tokenizer, which is copied, or its image processor. The default is the one that it was trained
            or saved with.
        int8: On a CPU, run the backbone in int8 if held-out examples showed no loss from that. The scores are then
            close to the model's own, and the decisions are the same.
    """

    def __init__(
        self, model: MixedRadixModel | str | os.PathLike[str], processor: Processor | None = None, int8: bool = True
    ) -> None:
        if isinstance(model, str | os.PathLike):
            model = _load_on_accelerator(model)
        self.model = model
        self.name: str = model.name_or_path or "the model"
        self.reads_images = model.modality == "image"
        self.multi_label: bool = model.head.plan.multi_label
        if processor is None:
            processor = source_processor(model)
        if processor is None or model.is_per_position or model.can_generate() or model.modality == "audio":
            raise ValueError(
                f"{self.name} must be a classifier of whole texts or images, with its tokenizer or processor "
                "saved beside it or given as processor="
            )
        if isinstance(processor, PreTrainedTokenizerBase):
            processor = prepared_copy(processor, model.backbone.base_model)
        self.processor: Any = processor
        """A tokenizer, or if the model `reads_images`, an image processor."""
        self.record = _training_record(model)
        self._encode: Encode = estimate if int8 else encode
        if is_plain_ngram_model(model):
            self._encode = encode_ngrams

    @property
    def texts(self) -> Mapping[str, str]:
        """The label texts, by name."""
        return self.model.config.label_texts or {}

    def described(self, label: int) -> dict[str, str]:
        """Return a label's name, and its text if the model has label texts."""
        name = self.model.config.labels_by_id[label]
        texts = self.texts
        return {"label": name, "label_text": texts.get(name, "")} if texts else {"label": name}

    @overload
    def predict(  # type: ignore[overload-overlap]  # A string is an iterable of strings too.
        self,
        inputs: RawInput,
        top_k: int = 5,
        precision: float | None = None,
        back_off: bool = False,
        mask: LabelMask | None = None,
        explain: bool = False,
    ) -> Answer: ...

    @overload
    def predict(
        self,
        inputs: Iterable[RawInput],
        top_k: int = 5,
        precision: float | None = None,
        back_off: bool = False,
        mask: LabelMask | None = None,
        explain: bool = False,
    ) -> list[Answer]: ...

    def predict(
        self,
        inputs: Any,
        top_k: int = 5,
        precision: float | None = None,
        back_off: bool = False,
        mask: LabelMask | None = None,
        explain: bool = False,
    ) -> Answer | list[Answer]:
        """Return `{"predictions": [{"label": ..., "score": ...}, ...]}` for one text, or a list of those for a list.

        An answer that people have fixed has the key `ruling`: "correction", "title" or "never".

        Args:
            inputs: Texts; or for an image model, paths or PIL images.
            precision: Adds each input's `decision`, as the model's `decide` gives it with `back_off`.
            mask: The labels that are allowed, as their names or as a boolean for each label; or a list with such a
                mask, or None, for each input. A single-label model's scores are then shares among those labels, but
                its decisions go by the unmasked scores.
            explain: Adds each text's `explanation`: the words that count most for its first label.
        """
        if back_off and precision is None:
            raise ValueError("back_off changes only decisions, so give a precision too")
        decide = None if precision is None else Decider(self.model, precision, back_off)
        if isinstance(inputs, str) or (self.reads_images and not isinstance(inputs, Iterable)):
            allowed = None if mask is None else label_mask(self.model, mask, 1)
            return self._answers([inputs], top_k, decide, allowed, explain)[0]
        if isinstance(inputs, Mapping) or hasattr(inputs, "columns"):
            raise ValueError(f"inputs is a {type(inputs).__name__}, but must be a list, or one column of it")
        answers = []
        for block, allowed in self._masked_blocks(inputs, mask):
            answers += self._answers(block, top_k, decide, allowed, explain)
        return answers

    def _masked_blocks(
        self, inputs: Iterable[RawInput], mask: LabelMask | None
    ) -> Iterator[tuple[list[RawInput], Tensor | None]]:
        """Yield each block of inputs with its `[1 or n, labels]` mask."""
        if not is_per_input(mask):
            allowed = None if mask is None else label_mask(self.model, mask, 1)
            yield from zip(self.blocks(inputs), itertools.repeat(allowed))
            return
        inputs = list(inputs)
        masks = masks_by_input(mask, len(inputs))
        size = min(ROWS_AT_ONCE, max(1, MASK_BYTES_AT_ONCE // self.model.config.num_labels))
        for start, block in zip(itertools.count(step=size), self.blocks(inputs, size)):
            yield block, label_mask(self.model, masks[start : start + size], len(block))

    def blocks(self, inputs: Iterable[RawInput], size: int | None = None) -> Iterator[list[RawInput]]:
        """Yield the inputs in lists that are small enough for `features`."""
        remaining = iter(inputs)
        while block := list(itertools.islice(remaining, size or ROWS_AT_ONCE)):
            if not self.reads_images:
                _check_strings(block)
            yield block

    def features(self, inputs: Sequence[RawInput], decider: Decider | None = None) -> Tensor:
        """Return `[n, hidden]` features. They are zero for a blank input, and for a text with no known n-gram.

        Args:
            decider: An input whose decision int8 could change is read again without it.
        """
        features = self._features(inputs, self._encode)
        check = int8_check(self.model) if decider is not None and self._encode is estimate else None
        if decider is not None and check is not None:
            unsure = decider.could_change(features, check.error)
            if unsure:
                features[unsure] = self._features([inputs[index] for index in unsure], encode)
        return features

    def _features(self, inputs: Sequence[RawInput], read: Encode) -> Tensor:
        with torch.set_grad_enabled(False):
            if len(inputs) == 1 and not self.reads_images and not _is_blank(inputs[0]):  # It needs no sorting.
                return read(self.model, tokenized(self.processor, str(inputs[0]), as_tensors=True))
            return self._features_in_batches(inputs, read)

    def _features_in_batches(self, inputs: Sequence[RawInput], read: Encode) -> Tensor:
        model = self.model
        features = torch.zeros(len(inputs), model.head.hidden_size, device=model.device)
        readable = np.flatnonzero([not _is_blank(one) for one in inputs])
        if len(readable):
            batches: Any = image_batches if self.reads_images else text_batches
            for indices, batch in batches(self.processor, [inputs[index] for index in readable.tolist()]):
                features[readable[indices]] = read(model, batch)
        return features

    def shortlists(
        self, inputs: Sequence[RawInput], top_k: int, decider: Decider | None = None, mask: Tensor | None = None
    ) -> Shortlists:
        """Return the answers for a block of inputs as arrays, under a `[1 or n, labels]` mask."""
        features = self.features(inputs, decider)
        # Where nothing wraps the head, this finds it a microsecond sooner than `model.head`.
        head = self.model._modules.get("classifier")
        if type(head) is not MixedRadixClassificationHead:
            head = self.model.head
        k = min(whole_number("top_k", top_k, 1), head.num_labels)
        if decider is None:
            top, decisions = head.topk(features, k, mask=mask), None
        else:
            top, decisions = decider.with_topk(features, k, mask)
        scores = np.exp(top.log_probs.numpy(force=True), dtype=np.float64)
        scores *= np.logical_or.reduce(features.numpy(force=True), 1, keepdims=True)
        labels = np.where(scores > 0, top.labels.numpy(force=True), -1)

        rulings = self.rulings(inputs)
        if rulings:
            rulings = under_mask(rulings, mask)
            put_first(rulings, labels, scores, self.multi_label)
            if decider is not None and decisions is not None:
                decider.obey(rulings, decisions)
        return Shortlists(labels, scores, decisions, rulings)

    def rulings(self, inputs: Sequence[RawInput]) -> Rulings:
        return {} if self.reads_images else rulings_of_texts(self.model, cast(Sequence[str], inputs))

    def explanations(self, inputs: Sequence[RawInput], found: Shortlists) -> list[list[str]]:
        """Return the words that count most for each text's first label. One that a ruling gave has none."""
        if self.reads_images:
            raise ValueError(f"an explanation names words, but {self.name} reads images")
        labels = found.labels[:, 0].copy()
        labels[[index for index, ruling in found.rulings.items() if ruling.labels]] = -1
        return explanations(self.features, self.model.head, cast(Sequence[str], inputs), labels.tolist())

    def _answers(
        self, inputs: Sequence[RawInput], top_k: int, decider: Decider | None, mask: Tensor | None, explain: bool
    ) -> list[Answer]:
        found = self.shortlists(inputs, top_k, decider, mask)
        answers: list[Answer]
        if found.decisions is None:
            answers = [{"predictions": predictions} for predictions in self._named(found)]
        else:
            pairs = zip(found.decisions, self._named(found), strict=True)
            answers = [{"decision": decision, "predictions": predictions} for decision, predictions in pairs]
        for index, ruling in found.rulings.items():
            answers[index]["ruling"] = ruling.kind
        if explain:
            for answer, words in zip(answers, self.explanations(inputs, found), strict=True):
                answer["explanation"] = words
        return answers

    def _named(self, found: Shortlists) -> list[list[Prediction]]:
        """Do `described` through one flat list, which gives the garbage collector less to do."""
        config = self.model.config
        label_names = config.names
        names = label_names.names if label_names else config.labels_by_id
        texts = config.code_book.texts
        is_listed = found.scores > 0
        ids = found.labels[is_listed].tolist()
        scored = zip(map(names.__getitem__, ids), found.scores[is_listed].tolist(), strict=True)
        listed: list[Prediction]
        if texts:
            listed = [{"label": name, "label_text": texts.get(name, ""), "score": score} for name, score in scored]
        else:
            listed = [{"label": name, "score": score} for name, score in scored]
        ends = itertools.accumulate(np.add.reduce(is_listed, 1).tolist(), initial=0)
        return [listed[start:end] for start, end in itertools.pairwise(ends)]


def _load_on_accelerator(source: str | os.PathLike[str]) -> MixedRadixModel:
    model: torch.nn.Module = load_model(source)
    return cast(MixedRadixModel, model.to(torch.accelerator.current_accelerator(check_available=True) or "cpu"))


def _training_record(model: MixedRadixModel) -> dict[str, Any]:
    """Return the `RECORD_FILE` that was saved beside the model, or an empty one."""
    if not model.name_or_path:
        return {}
    path = find_file(model.name_or_path, RECORD_FILE, **model.source_options)
    try:
        return json.loads(path.read_bytes()) if path else {}
    except json.JSONDecodeError as error:
        raise ValueError(f"{path} is damaged ({error}); the model works without it") from error


def _is_blank(one: RawInput) -> bool:
    return isinstance(one, str) and not one.strip()


def _check_strings(inputs: Iterable[object]) -> None:
    for one in inputs:
        if not isinstance(one, str):
            raise ValueError(f"inputs holds {one!r:.60}, but this model reads strings; give '' for none")
