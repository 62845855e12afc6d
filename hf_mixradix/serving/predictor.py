"""A classifier with its tokenizer or image processor, which takes raw inputs."""

import contextlib
import itertools
import json
import math
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from transformers import AutoConfig

from ..backbones.ngrams.model import NgramModel
from ..codes.planner import whole_number
from ..heads.torch_utils import evaluating
from ..hub.files import find_file
from ..models.saving import source_processor
from ..tasks import MODEL_CLASSES, MixedRadixConfig
from .inputs import image_batches, prepare_tokenizer, text_batches

RECORD_FILE = "training_data.json"
"""What the `train` command saw: the columns' names, each label's number of rows, and the held-out accuracy."""
ROWS_AT_ONCE = 2048
_NOTHING = contextlib.nullcontext()


def load_model(source: str | os.PathLike[str]) -> Any:
    """Return a saved model, as the class that it was saved from."""
    source = os.fspath(source)
    if not Path(source).exists() and not re.fullmatch(r"\w[^/]*/[^/]+", source):
        raise ValueError(f"there is no folder {source}; give a saved model's folder, or a Hub id such as user/model")
    config = AutoConfig.from_pretrained(source)
    if not isinstance(config, MixedRadixConfig):
        raise ValueError(f"{source} is not a mixed-radix model; make one with `hf-mixradix train` or `convert`")
    tasks = getattr(config, "auto_map", {})
    saved = (cls for cls in MODEL_CLASSES if cls.auto_model.__name__ in tasks)
    return next(saved, MODEL_CLASSES[0]).from_pretrained(source)


class Shortlists(NamedTuple):
    labels: NDArray[np.int64]
    """`[rows, k]` ids, best first. They end in -1 where there are fewer, as for an input that the model cannot read."""
    scores: NDArray[np.float64]
    """Their probabilities."""


class Predictor:
    """Gives shortlists and decisions for texts, or for images.

    Args:
        model: A classifier of whole texts or images; or its folder or Hub id, which is loaded onto the accelerator if
            there is one.
        processor: Its tokenizer or image processor. The default is the one that it was trained or saved with.
    """

    def __init__(self, model: Any, processor: Any = None) -> None:
        is_own = isinstance(model, str | os.PathLike)
        if is_own:
            model = load_model(model).to(torch.accelerator.current_accelerator(check_available=True) or "cpu")
        self.model, self.processor = model, source_processor(model) if processor is None else processor
        self.name, self.reads_images = model.name_or_path or "the model", model.modality == "image"
        if self.processor is None or model.is_per_position or model.can_generate() or model.modality == "audio":
            raise ValueError(
                f"{self.name} must be a classifier of whole texts or images, with its tokenizer or processor "
                "saved beside it or given as processor="
            )
        if not self.reads_images:
            prepare_tokenizer(self.processor, model.backbone.base_model)
        path = model.name_or_path and find_file(model.name_or_path, RECORD_FILE, **model.source_options)
        self.record: dict[str, Any] = json.loads(path.read_bytes()) if path else {}
        self.multi_label: bool = model.head.plan.multi_label
        is_plain = type(model.backbone) is NgramModel and not (model.config.dense_layers or model.config.ngrams)
        self._parts = (
            model._modules
            if is_own and is_plain and type(model) in MODEL_CLASSES and model.device.type == "cpu"
            else None
        )
        """For n-grams alone. The layers around the table and the head would take longer over one text than those do."""
        self._decider: tuple[Any, Any] = None, None

    def decider(self, precision: float, back_off: bool) -> Callable[[Tensor], list[Any]]:
        """Return the model's. Checking its thresholds takes longer than a prediction, so it waits for a change."""
        tensors = itertools.chain(self.model.head.parameters(), self.model.head.buffers(), self.model.parameters())
        key = (
            precision,
            back_off,
            self.model.config.calibration,
            [(id(t), t.is_inference() or t._version) for t in tensors],
        )
        if key != self._decider[0] or self.model.training:
            self._decider = key, self.model.decider(precision, back_off)
        return self._decider[1]

    @property
    def texts(self) -> Mapping[str, str]:
        """The label texts, by name."""
        return self.model.config.label_texts or {}

    def described(self, label: int) -> dict[str, str]:
        """Return a label's name, and its text if the model has label texts."""
        name, texts = self.model.config.labels_by_id[label], self.texts
        return {"label": name, "label_text": texts.get(name, "")} if texts else {"label": name}

    def predict(self, inputs: Any, top_k: int = 5, precision: float | None = None, back_off: bool = False) -> Any:
        """Return `{"predictions": [{"label": ..., "score": ...}, ...]}` for one text, or a list of those for a list.

        Args:
            inputs: Texts; or for an image model, paths or PIL images.
            precision: Adds each input's `decision`, as the model's `decide` gives it with `back_off`.
        """
        if back_off and precision is None:
            raise ValueError("back_off changes only decisions, so give a precision too")
        decide = None if precision is None else self.decider(precision, back_off)
        if isinstance(inputs, str) or (self.reads_images and not isinstance(inputs, Iterable)):
            return self._answers([inputs], top_k, decide)[0]
        if isinstance(inputs, Mapping) or hasattr(inputs, "columns"):
            raise ValueError(f"inputs is a {type(inputs).__name__}, but must be a list, or one column of it")
        return [answer for block in self.blocks(inputs) for answer in self._answers(block, top_k, decide)]

    def _answers(self, inputs: Sequence[Any], top_k: int, decide: Any) -> list[dict[str, Any]]:
        features, config, answers = self.features(inputs), self.model.config, []
        names, texts = own.names if (own := config.names) else config.labels_by_id, config.code_book.texts
        log_probs, labels, read = self._best(features, top_k)
        # Python's own floats, since each call to NumPy would cost one text more than all of this does.
        for ids, scores, is_read in zip(labels.tolist(), log_probs.tolist(), read.tolist(), strict=True):
            pairs = zip(ids, map(math.exp, scores), strict=True) if is_read else ()
            if texts:  # As `described` gives them, without a call for each label.
                named = [(names[label], p) for label, p in pairs if p > 0]
                found = [{"label": name, "label_text": texts.get(name, ""), "score": p} for name, p in named]
            else:
                found = [{"label": names[label], "score": p} for label, p in pairs if p > 0]
            answers.append({"predictions": found})
        return (
            [{"decision": one} | row for one, row in zip(decide(features), answers, strict=True)] if decide else answers
        )

    def blocks(self, inputs: Iterable[Any]) -> Iterator[list[Any]]:
        pending = iter(inputs)
        while block := list(itertools.islice(pending, ROWS_AT_ONCE)):
            if not self.reads_images and (others := [one for one in block if not isinstance(one, str)]):
                raise ValueError(f"inputs holds {others[0]!r:.60}, but this model reads strings; give '' for none")
            yield block

    def features(self, inputs: Sequence[Any]) -> Tensor:
        """Return `[rows, hidden]` features. They are zero for an empty input, and for a text with no known n-gram."""
        model = self.model
        with torch.set_grad_enabled(False), evaluating(model) if model.training else _NOTHING:
            if len(inputs) == 1 and not self.reads_images and inputs[0].strip():
                return self._encoded(self.processor(inputs[0], truncation=True, return_tensors="pt"))
            filled = np.flatnonzero([not isinstance(one, str) or one.strip() != "" for one in inputs])
            features = torch.zeros(len(inputs), model.head.hidden_size, device=model.device)
            batches = image_batches if self.reads_images else text_batches
            for at, batch in batches(self.processor, [inputs[i] for i in filled.tolist()]) if len(filled) else ():
                features[filled[at]] = self._encoded(batch)
        return features

    def _encoded(self, batch: Mapping[str, Tensor]) -> Tensor:
        if self._parts:
            return self._parts["backbone"]._modules["table"].forward(batch["input_ids"], 0.0).float()
        return self.model.encode(self.model.backbone_inputs(batch))[0].float()

    def _best(self, features: Tensor, top_k: int) -> tuple[Tensor, Tensor, Any]:
        """Return `[rows, k]` log-probabilities and ids, and `[rows]` flags for the rows that have any features."""
        head = self._parts["classifier"] if self._parts else self.model.head
        log_probs, labels = head.topk(features, min(whole_number("top_k", top_k, 1), head.num_labels))
        return log_probs, labels, np.logical_or.reduce(features.numpy(force=True), 1)

    def shortlists(self, features: Tensor, top_k: int) -> Shortlists:
        log_probs, labels, read = self._best(features, top_k)
        scores = np.exp(log_probs.numpy(force=True), dtype=np.float64) * read[:, None]
        return Shortlists(np.where(scores > 0, labels.numpy(force=True), -1), scores)
