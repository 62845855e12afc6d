"""The stock pipelines on the top-k path: the same arguments and output, without a score for every label."""

import copy
import functools
import math
import os
import threading
from collections.abc import Iterable, Iterator, Mapping, MutableMapping, Sized
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch
import transformers
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import Dataset
from transformers.pipelines import PIPELINE_REGISTRY, get_task
from transformers.pipelines.token_classification import AggregationStrategy
from transformers.utils import ModelOutput

from ..backbones.batches import Batch
from ..backbones.ngrams.model import NgramModel
from ..fitting.masks import LabelMask, is_per_input, label_mask, masks_by_input
from ..fitting.rulings import rulings_of_tokens, under_mask
from ..heads.torch_utils import without_training_mode
from ..models.config import MixedRadixConfig
from ..tasks.base import MixedRadixModel

EXCLUDED = -1e20
"""A label with a lower log-probability was removed or masked."""

Options: TypeAlias = dict[str, Any]
StageOptions: TypeAlias = tuple[Options, Options, Options]
"""The keywords of a pipeline's `preprocess`, `_forward` and `postprocess`."""
Outputs: TypeAlias = Mapping[str, Tensor]
ScoredLabel: TypeAlias = dict[str, str | float | None]


def _is_mixed_radix(model: nn.Module) -> bool:
    return isinstance(model.config, MixedRadixConfig)  # Unlike the model's class, this holds under an adapter too.


def _only(options: Options, *names: str) -> Options:
    return {name: options[name] for name in names if name in options}


_tokenizing = threading.Lock()
"""Each call sets its truncation on the tokenizer's backend, which all threads share, before it encodes."""
if hasattr(os, "register_at_fork"):  # A child, such as a DataLoader's worker, must not inherit it from another thread.
    os.register_at_fork(
        before=_tokenizing.acquire, after_in_parent=_tokenizing.release, after_in_child=_tokenizing.release
    )


class _MaskedInput(NamedTuple):
    input: object
    mask: Tensor
    """`[1, labels]`."""


class _MaskedInputs(Dataset[_MaskedInput]):
    """Pairs each input with its mask only when it is read, so that a data set still streams."""

    def __init__(self, model: MixedRadixModel, inputs: Any, masks: LabelMask) -> None:
        self.model = model
        self.inputs = inputs if isinstance(inputs, Sized) else list(inputs)
        self.masks = masks_by_input(masks, len(self))

    def __len__(self) -> int:
        return len(self.inputs)

    def __getitem__(self, index: int) -> _MaskedInput:
        mask = label_mask(self.model, [self.masks[index]], 1)
        return _MaskedInput(self.inputs[index], mask)  # type: ignore[index]


class _MixedRadixPipeline(transformers.Pipeline):
    """What all these pipelines share: masks, and predicting without dropout.

    One mask for all inputs is an option of `_forward`. An input's own mask is batched with its model inputs.
    """

    model: MixedRadixModel

    def _sanitize_parameters(self, *args: Any, **kwargs: Any) -> StageOptions:
        if kwargs.keys() & {"precision", "back_off"}:  # The stock method would hand them to the tokenizer, unread.
            raise ValueError("a pipeline makes no decisions; for precision and back_off, use Predictor.predict")
        has_mask_keyword = "mask" in kwargs
        mask: LabelMask | None = kwargs.pop("mask", None)
        preprocess, forward, postprocess = super()._sanitize_parameters(*args, **kwargs)  # type: ignore[safe-super]
        forward |= _only(postprocess, "top_k", "function_to_apply", "aggregation_strategy")
        if mask is not None:
            if not _is_mixed_radix(self.model):
                raise ValueError("mask needs a mixed-radix model; convert this one with from_flat")
            forward["mask"] = mask if is_per_input(mask) else label_mask(self.model, mask, 1)
        elif has_mask_keyword:
            forward["mask"] = None  # It takes the place of one that the pipeline was built with.
        return preprocess, forward, postprocess

    def run_single(self, inputs: object, preprocess: Options, forward: Options, postprocess: Options) -> Any:
        if is_per_input(forward.get("mask")):
            forward = forward | {"mask": label_mask(self.model, forward["mask"], 1)}
        return super().run_single(inputs, preprocess, forward, postprocess)

    def get_iterator(
        self,
        inputs: object,
        num_workers: int,
        batch_size: int,
        preprocess: Options,
        forward: Options,
        postprocess: Options,
    ) -> Iterable[Any]:
        if is_per_input(forward.get("mask")):
            forward = dict(forward)
            inputs = _MaskedInputs(self.model, inputs, forward.pop("mask"))
        return super().get_iterator(inputs, num_workers, batch_size, preprocess, forward, postprocess)

    def forward(self, model_inputs: MutableMapping[str, Any], **options: Any) -> Outputs:
        if options.get("mask") is None:
            options.pop("mask", None)
        if "label_mask" in model_inputs:
            options["mask"] = model_inputs.pop("label_mask")
        runner = self
        if self.model.training and _is_mixed_radix(self.model):
            runner = copy.copy(self)
            runner.model = without_training_mode(self.model)
        return super(_MixedRadixPipeline, runner).forward(model_inputs, **options)


def _input_and_mask(given: object) -> tuple[Any, dict[str, Tensor]]:
    """Return what the stock `preprocess` takes, and what is to be added to its result."""
    if isinstance(given, _MaskedInput):
        return given.input, {"label_mask": given.mask}
    return given, {}


class _WholeInputPipeline(_MixedRadixPipeline):
    """What the pipelines that rank labels for a whole text, image or recording share."""

    default_k: int

    def preprocess(self, given: object, **options: Any) -> Any:  # type: ignore[override]
        one, mask = _input_and_mask(given)
        model_inputs = super().preprocess(one, **options)  # type: ignore[safe-super]
        model_inputs.update(mask)
        return model_inputs

    def _forward(self, model_inputs: Batch, **options: Any) -> Outputs:  # type: ignore[override]
        if not _is_mixed_radix(self.model):
            return super()._forward(model_inputs)  # type: ignore[safe-super,arg-type]
        if not isinstance(self.model.backbone, NgramModel):
            return self._scores(model_inputs, options)
        # A text with no known n-gram has zero features, whose scores say nothing about it.
        features, _ = self.model.encode(self.model.backbone_inputs(model_inputs))
        return {**self._scores({"features": features}, options), "has_features": features.any(1)}

    def _scores(self, inputs: Batch, options: Options) -> Outputs:
        """Return the top-k labels if those are enough for the answer, and otherwise every label's logit."""
        model = self.model
        mask = _only(options, "mask")
        k = options.get("top_k", self.default_k)
        multi_label = model.head.plan.multi_label
        function = options.get("function_to_apply")
        function_name = getattr(function, "value", function)  # The text pipeline has an enum, and the others strings.
        wants_probabilities = function_name in (None, "sigmoid" if multi_label else "softmax")

        if wants_probabilities and k is not None and 0 < k < model.config.num_labels:
            output = model(**inputs, **mask, top_k=k)
            return {"top_labels": output.top_labels, "top_log_probs": output.top_log_probs}
        if not wants_probabilities and model.head.adopted and not multi_label:
            return self._original_logits(inputs, mask.get("mask"))
        return super()._forward({**inputs, **mask})  # type: ignore[safe-super]

    def _original_logits(self, inputs: Batch, mask: Tensor | None) -> Outputs:
        """Return a converted model's raw logits. Any function but softmax can tell them from log-probabilities."""
        tree = self.model.head.tree
        features, _ = self.model.encode(self.model.backbone_inputs(inputs))
        logits = tree.rows(features.to(tree.dtype))
        if mask is not None:
            logits = logits.masked_fill(~mask.to(logits.device), -torch.inf)
        return ModelOutput(logits=logits)

    def postprocess(self, model_outputs: Outputs, **options: Any) -> Any:
        # Without `top_k`, the stock text pipeline answers with one label, and not with a list.
        wants_one_label = self.default_k == 1 and options.get("_legacy", True)
        if "has_features" in model_outputs and not model_outputs["has_features"][0]:
            return {"label": None, "score": 0.0} if wants_one_label else []
        if "top_labels" not in model_outputs:
            return self._postprocess_logits(model_outputs, options)
        names = self.model.config.labels_by_id
        pairs = zip(model_outputs["top_labels"][0].tolist(), model_outputs["top_log_probs"][0].tolist(), strict=True)
        ranked = [
            {"label": names[label], "score": math.exp(log_prob)} for label, log_prob in pairs if not log_prob < EXCLUDED
        ]
        return ranked[0] if wants_one_label else ranked

    def _postprocess_logits(self, model_outputs: Outputs, options: Options) -> ScoredLabel | list[ScoredLabel]:
        """Return the stock answer, less the labels that were removed or masked."""
        answer = super().postprocess(model_outputs, **options)  # type: ignore[safe-super,arg-type]
        if not isinstance(answer, list):
            return answer
        excluded_ids = (model_outputs["logits"][0] < EXCLUDED).nonzero()[:, 0].tolist()
        excluded = {self.model.config.id2label[label] for label in excluded_ids}
        return [entry for entry in answer if entry["label"] not in excluded]


class TextPipeline(_WholeInputPipeline, transformers.TextClassificationPipeline):
    default_k = 1

    def preprocess(self, given: object, **options: Any) -> Any:  # type: ignore[override]
        with _tokenizing:
            return super().preprocess(given, **options)

    def _forward(self, model_inputs: Batch, **options: Any) -> Outputs:  # type: ignore[override]
        outputs = super()._forward(model_inputs, **options)
        if not _is_mixed_radix(self.model):
            return outputs
        input_ids = model_inputs["input_ids"]
        rulings = under_mask(rulings_of_tokens(self.model, input_ids), options.get("mask"))
        if not rulings:
            return outputs
        ruled = [torch.tensor(rulings[index].labels if index in rulings else []) for index in range(len(input_ids))]
        return {**outputs, "ruled": pad_sequence([ids.long() for ids in ruled], batch_first=True, padding_value=-1)}

    def postprocess(self, model_outputs: Outputs, **options: Any) -> Any:  # type: ignore[override]
        """Put any ruled labels first, as `Predictor` does."""
        answer = super().postprocess(model_outputs, **options)
        ids = model_outputs["ruled"][0].tolist() if "ruled" in model_outputs else []
        names = [self.model.config.id2label[label] for label in ids if label >= 0]
        if not names:
            return answer
        ruled = [{"label": name, "score": 1.0} for name in names]
        if not isinstance(answer, list):
            return ruled[0]
        others = [] if self.model.head.plan.multi_label else [one for one in answer if one["label"] not in names]
        return (ruled + others)[: options.get("top_k")]


class ImagePipeline(_WholeInputPipeline, transformers.ImageClassificationPipeline):  # type: ignore[misc]
    default_k = 5


class AudioPipeline(_WholeInputPipeline, transformers.AudioClassificationPipeline):  # type: ignore[misc]
    default_k = 5


class _TopLabel(NamedTuple):
    """Stands in for a token's `[labels]` scores, of which the stock aggregation reads only the highest."""

    label: int
    score: np.float32

    def argmax(self) -> int:
        return self.label

    def max(self) -> np.float32:
        return self.score

    def __getitem__(self, label: object) -> np.float32:  # type: ignore[override]
        return self.score


class TokenPipeline(_MixedRadixPipeline, transformers.TokenClassificationPipeline):
    """Runs the stock methods on shallow copies of itself, in which the steps that need every score are replaced."""

    def preprocess(self, given: object, **options: Any) -> Iterator[Options]:  # type: ignore[override]
        text, mask = _input_and_mask(given)
        with _tokenizing:
            chunks = list(super().preprocess(text, **options))
        return (chunk | mask for chunk in chunks)

    def _forward(self, model_inputs: Batch, **options: Any) -> Outputs:  # type: ignore[override]
        if not _is_mixed_radix(self.model):
            return super()._forward(model_inputs)
        mask = {"mask": options["mask"].unsqueeze(1)} if "mask" in options else {}  # [batch, positions, labels]
        masked_model = functools.partial(self.model, **mask)
        extra_outputs: dict[str, Tensor] = {}

        def top_label_only(**inputs: Any) -> Outputs:
            output = masked_model(**inputs, top_k=1)
            extra_outputs["top_labels"] = output.top_labels  # The stock method passes on nothing but the logits.
            return {"logits": output.top_log_probs}

        needs_every_score = options.get("aggregation_strategy") == AggregationStrategy.AVERAGE
        stand_in: Any = copy.copy(self)
        stand_in.model = masked_model if needs_every_score else top_label_only
        outputs = super(TokenPipeline, stand_in)._forward(model_inputs)
        return outputs | extra_outputs

    def postprocess(self, all_outputs: list[Outputs], **options: Any) -> list[Options]:  # type: ignore[override]
        if "top_labels" not in all_outputs[0]:
            return super().postprocess(all_outputs, **options)
        chunks = iter(all_outputs)

        # The stock method calls this once for each chunk of a long text, in order, with a softmax over one score.
        def gather(sentence: str, input_ids: object, scores: object, *args: Any, **kwargs: Any) -> list[Options]:
            chunk = next(chunks)
            labels = chunk["top_labels"][0, :, 0].tolist()
            probabilities = chunk["logits"][0, :, 0].exp().numpy()
            tokens = list(map(_TopLabel, labels, probabilities))
            return self.gather_pre_entities(sentence, input_ids, tokens, *args, **kwargs)  # type: ignore[arg-type]

        stand_in: Any = copy.copy(self)
        stand_in.gather_pre_entities = gather
        return super(TokenPipeline, stand_in).postprocess(all_outputs, **options)


PIPELINES = {
    "text-classification": TextPipeline,
    "token-classification": TokenPipeline,
    "image-classification": ImagePipeline,
    "audio-classification": AudioPipeline,
}


def pipeline(
    task: str | None = None, model: str | transformers.PreTrainedModel | None = None, *args: Any, **kwargs: Any
) -> transformers.Pipeline:
    """Return `transformers.pipeline(task, model, ...)`, which predicts through `top_k` if the model is mixed-radix.

    A text with no known n-gram gets an empty list; or without `top_k`, `{"label": None, "score": 0.0}`.
    """
    if task is None and isinstance(model, str):
        task = get_task(model, kwargs.get("token"))
    elif task is None:
        task = getattr(model, "task", None)
    if task is not None:
        canonical_task, *_ = PIPELINE_REGISTRY.check_task(task)
        kwargs.setdefault("pipeline_class", PIPELINES.get(canonical_task))
    return transformers.pipeline(task, model, *args, **kwargs)  # type: ignore[arg-type]
