"""A classifier with its tokenizer or image processor, which takes raw inputs."""

import json
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from transformers import AutoConfig

from ..codes.planner import whole_number
from ..heads.scorer import evaluating
from ..hub.files import find_file
from ..models import MODEL_CLASSES, MixedRadixConfig
from ..models.saving import source_processor
from .inputs import image_batches, prepare_tokenizer, text_batches

RECORD_FILE = "training_data.json"
"""What the `train` command saw: the columns' names, and each label's number of rows."""
ROWS_AT_ONCE = 2048
SCORE_DIGITS = 5


def load_model(source: str | os.PathLike[str]) -> Any:
    """Return a saved model, as the class that it was saved from."""
    source = os.fspath(source)
    if not Path(source).exists() and not re.fullmatch(r"\w[^/]*/[^/]+", source):
        raise ValueError(f"there is no folder {source}; give a saved model's folder, or a Hub id such as user/model")
    config = AutoConfig.from_pretrained(source)
    if not isinstance(config, MixedRadixConfig):
        raise ValueError(f"{source} is not a mixed-radix model; make one with `hf-mixradix train` or `convert`")
    tasks = getattr(config, "auto_map", {})
    return next((cls for cls in MODEL_CLASSES if cls.auto_model.__name__ in tasks), MODEL_CLASSES[0]).from_pretrained(
        source
    )


class Answers(NamedTuple):
    labels: NDArray[np.int64]
    """`[rows, k]` ids, best first. They end in -1 where there are fewer, as for an input that the model cannot read."""
    scores: NDArray[np.float64]
    """Their probabilities."""
    decisions: list[Any] | None = None


class Predictor:
    """Gives shortlists and decisions for texts, or for images.

    Args:
        model: A classifier of whole texts or images, or its folder or Hub id. One that is loaded here goes to the
            accelerator, if there is one.
        processor: Its tokenizer or image processor. The default is the one that it was trained or saved with.
    """

    def __init__(self, model: Any, processor: Any = None) -> None:
        if isinstance(model, str | os.PathLike):
            model = load_model(model).to(torch.accelerator.current_accelerator(check_available=True) or "cpu")
        self.model, self.processor = model, source_processor(model) if processor is None else processor
        self.name = model.name_or_path or "the model"
        if (
            self.processor is None
            or model.task not in ("text-classification", "image-classification")
            or model.is_per_position
        ):
            raise ValueError(
                f"{self.name} must be a classifier of whole texts or images, with its tokenizer or processor "
                "saved beside it or given as processor="
            )
        self.reads_images = model.modality == "image"
        if not self.reads_images:
            prepare_tokenizer(self.processor, model.backbone.base_model)
        path = model.name_or_path and find_file(model.name_or_path, RECORD_FILE, **model.source_options)
        self.record: dict[str, Any] = json.loads(path.read_bytes()) if path else {}
        self.names = model.config.labels_by_id
        self.texts: dict[str, str] = {}
        """The label texts, by name."""

    @property
    def multi_label(self) -> bool:
        return self.model.config.problem_type == "multi_label_classification"

    def predict(
        self, inputs: Sequence[Any], top_k: int = 5, precision: float | None = None, back_off: bool = False
    ) -> list[dict[str, Any]]:
        """Return `{"predictions": [{"label": ..., "score": ...}, ...]}` for each input, as the `predict` command does.

        Args:
            inputs: Texts; or for an image model, paths or PIL images.
            precision: Adds each input's `decision`, as the model's `decide` gives it.
        """
        rows = []
        for block in self.blocks(inputs):
            labels, scores, decisions = self.answers(self.features(block), top_k, precision, back_off)
            for index, pairs in enumerate(map(zip, labels.tolist(), scores.tolist())):
                shortlist = [{**self.described(label), "score": score} for label, score in pairs if label >= 0]
                rows.append({**({"decision": decisions[index]} if decisions else {}), "predictions": shortlist})
        return rows

    def described(self, label: int) -> dict[str, str]:
        """Return a label's name, and its text if the model has label texts."""
        name = self.names[label]
        return {"label": name, "label_text": self.texts.get(name, "")} if self.texts else {"label": name}

    def blocks(self, inputs: Sequence[Any]) -> Iterator[list[Any]]:
        if isinstance(inputs, str | os.PathLike):
            raise ValueError(f"inputs is {inputs!r:.60}, but must be a list; put a single input in one")
        for start in range(0, len(inputs), ROWS_AT_ONCE):
            block = list(inputs[start : start + ROWS_AT_ONCE])
            if not self.reads_images and (others := [one for one in block if not isinstance(one, str)]):
                raise ValueError(f"inputs holds {others[0]!r:.60}, but this model reads strings; give '' for none")
            yield block

    @torch.no_grad()
    def features(self, inputs: Sequence[Any]) -> Tensor:
        """Return `[rows, hidden]` features. They are zero for an empty input, and for a text with no known n-gram."""
        model = self.model
        features = torch.zeros(len(inputs), model.head.hidden_size, device=model.device)
        filled = np.flatnonzero([not isinstance(one, str) or one.strip() != "" for one in inputs])
        batches = image_batches if self.reads_images else text_batches
        with evaluating(model):
            for at, batch in (
                batches(self.processor, [inputs[index] for index in filled.tolist()]) if len(filled) else ()
            ):
                features[filled[at]] = model.encode(model.backbone_inputs(batch))[0].float()
        return features

    @torch.no_grad()
    def answers(self, features: Tensor, top_k: int, precision: float | None = None, back_off: bool = False) -> Answers:
        k = min(whole_number("top_k", top_k, 1), self.model.head.num_labels)
        labels, scores = np.full((len(features), k), -1), np.zeros((len(features), k))
        read = features.any(1).cpu().numpy()
        output = self.model(features=features[read], top_k=k, return_dict=True)
        log_probs = output.top_log_probs.double().cpu()
        labels[read] = output.top_labels.cpu().where(log_probs.isfinite(), -1)
        scale = 10 ** (SCORE_DIGITS - 1 - (log_probs.clamp_min(-600) / np.log(10)).floor())
        scores[read] = (log_probs.exp() * scale).round() / scale
        return Answers(labels, scores)
