"""The stock pipelines, on the top-k path: the same arguments and output, without a score for every label."""

import copy
import functools
import math
from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor
from transformers.pipelines import PIPELINE_REGISTRY, get_task
from transformers.pipelines.token_classification import AggregationStrategy
from transformers.utils import ModelOutput

from ..heads.options import MULTI_LABEL
from ..models.config import MixedRadixConfig

EXCLUDED = -1e20
"""A label with a lower log-probability was removed or masked."""


def _is_ours(model: Any) -> bool:
    return isinstance(model.config, MixedRadixConfig)  # Also under an adapter.


def _mask_option(model: Any, mask: Any) -> dict[str, Tensor]:
    """Return a model's `mask` keyword, given a boolean for each label or the names of those that are allowed."""
    if mask is None:
        return {}
    if not _is_ours(model):
        raise ValueError("mask needs a mixed-radix model; convert this one with from_flat")
    count, listed = model.config.num_labels, mask.tolist() if hasattr(mask, "tolist") else mask
    kinds = set(map(type, listed)) if isinstance(listed, list | tuple | set) else set()
    if kinds == {str}:
        allowed = torch.zeros(count, dtype=torch.bool).index_fill_(0, torch.tensor(model.label_ids([*listed])), True)
    elif kinds == {bool} and len(listed) == count:
        allowed = torch.tensor(listed)
    else:
        raise ValueError(f"mask is {mask!r:.60}, but must be some label names, or a boolean for each of the {count}")
    allowed[model.removed_ids] = False
    if not allowed.any():
        raise ValueError("mask allows no label that the model still has")
    return {"mask": allowed.to(model.device)}


class _Ranked(transformers.Pipeline):
    """What the pipelines that rank labels for a whole input share."""

    default_k: int
    model: Any

    def _sanitize_parameters(self, *args: Any, mask: Any = None, **kwargs: Any) -> Any:
        before, during, after = super()._sanitize_parameters(*args, **kwargs)  # type: ignore[safe-super]
        during |= {name: after[name] for name in ("top_k", "function_to_apply") if name in after}
        return before, during | _mask_option(self.model, mask), after

    def _forward(self, model_inputs: Any, **options: Any) -> Any:  # type: ignore[override]
        k, function = options.get("top_k", self.default_k), options.get("function_to_apply")
        mask = {"mask": options["mask"]} if "mask" in options else {}
        multi_label = self.model.config.problem_type == MULTI_LABEL
        plain = getattr(function, "value", function) in (None, "sigmoid" if multi_label else "softmax")
        if _is_ours(self.model) and not plain and self.model.head.adopted and not multi_label:
            # These functions tell the original's raw logits from log-probabilities.
            features, _ = self.model.encode(self.model.backbone_inputs(model_inputs))
            logits = self.model.head.tree.rows(features.to(self.model.head.tree.dtype))
            return ModelOutput(logits=logits.masked_fill(~mask["mask"], -torch.inf) if mask else logits)
        if not (_is_ours(self.model) and plain and 0 < (k or 0) < self.model.config.num_labels):
            return super()._forward({**model_inputs, **mask})  # type: ignore[safe-super]
        output = self.model(**model_inputs, **mask, top_k=k)
        return {"top_labels": output.top_labels, "top_log_probs": output.top_log_probs}

    def postprocess(self, model_outputs: Any, **options: Any) -> Any:
        if "top_labels" not in model_outputs:
            found = super().postprocess(model_outputs, **options)  # type: ignore[safe-super]
            out = {
                self.model.config.id2label[i] for i in (model_outputs["logits"][0] < EXCLUDED).nonzero()[:, 0].tolist()
            }
            return [entry for entry in found if entry["label"] not in out] if isinstance(found, list) else found
        labels, log_probs = (model_outputs[name][0].tolist() for name in ("top_labels", "top_log_probs"))
        pairs, names = zip(labels, log_probs, strict=True), self.model.config.labels_by_id
        ranked = [{"label": names[label], "score": math.exp(p)} for label, p in pairs if not p < EXCLUDED]
        return ranked[0] if self.default_k == 1 and options.get("_legacy", True) else ranked


class TextPipeline(_Ranked, transformers.TextClassificationPipeline):  # type: ignore[misc]
    default_k = 1


class ImagePipeline(_Ranked, transformers.ImageClassificationPipeline):  # type: ignore[misc]
    default_k = 5


class AudioPipeline(_Ranked, transformers.AudioClassificationPipeline):  # type: ignore[misc]
    default_k = 5


class _Best(NamedTuple):
    """A token's best label, which answers the questions that the stock aggregation asks of its scores."""

    label: int
    score: Any

    def argmax(self) -> int:
        return self.label

    def max(self) -> Any:
        return self[self.label]

    def __getitem__(self, label: Any) -> Any:
        return self.score


class TokenPipeline(transformers.TokenClassificationPipeline):
    model: Any

    def _sanitize_parameters(self, *args: Any, mask: Any = None, **kwargs: Any) -> Any:
        before, during, after = super()._sanitize_parameters(*args, **kwargs)
        during |= {name: after[name] for name in after.keys() & {"aggregation_strategy"}}
        return before, during | _mask_option(self.model, mask), after

    def _forward(self, model_inputs: Any, **options: Any) -> Any:  # type: ignore[override]
        mask = {"mask": options["mask"]} if "mask" in options else {}
        averages = options.get("aggregation_strategy") == AggregationStrategy.AVERAGE  # That needs every score.
        if not _is_ours(self.model):
            return super()._forward(model_inputs)
        found: dict[str, Tensor] = {}

        def best_only(**inputs: Any) -> dict[str, Tensor]:
            output = self.model(**inputs, **mask, top_k=1)
            found["top_labels"] = output.top_labels
            return {"logits": output.top_log_probs}

        stand_in = copy.copy(self)
        stand_in.model = functools.partial(self.model, **mask) if averages else best_only
        return super(TokenPipeline, stand_in)._forward(model_inputs) | found

    def postprocess(self, all_outputs: Any, **options: Any) -> Any:  # type: ignore[override]
        if "top_labels" not in all_outputs[0]:
            return super().postprocess(all_outputs, **options)
        chunks = iter(all_outputs)

        def gather(sentence: Any, input_ids: Any, scores: Any, *args: Any, **kwargs: Any) -> Any:
            chunk = next(chunks)
            best = map(_Best, chunk["top_labels"][0, :, 0].tolist(), torch.exp(chunk["logits"][0, :, 0]).numpy())
            return self.gather_pre_entities(sentence, input_ids, list(best), *args, **kwargs)  # type: ignore[arg-type]

        stand_in: Any = copy.copy(self)
        stand_in.gather_pre_entities = gather
        return super(TokenPipeline, stand_in).postprocess(all_outputs, **options)


PIPELINES = {
    "text-classification": TextPipeline,
    "token-classification": TokenPipeline,
    "image-classification": ImagePipeline,
    "audio-classification": AudioPipeline,
}


def pipeline(task: Any = None, model: Any = None, *args: Any, **kwargs: Any) -> Any:
    """Return `transformers.pipeline(task, model, ...)`, which predicts through `top_k` if the model is mixed-radix."""
    if task is None and model is not None:
        task = get_task(model, kwargs.get("token")) if isinstance(model, str) else getattr(model, "task", None)
    if task is not None:
        kwargs.setdefault("pipeline_class", PIPELINES.get(PIPELINE_REGISTRY.check_task(task)[0]))
    return transformers.pipeline(task, model, *args, **kwargs)
