"""Fitting the hybrid features of a model with `ngrams=True`: the n-gram vocabulary, and the n-grams' weight."""

import itertools
from collections.abc import Iterator

import torch
import torch.distributed as dist
from torch import Tensor
from transformers import PreTrainedTokenizerBase

from ..backbones.batches import Collator, Examples, batches, is_read_once, shuffled_rows
from ..backbones.ngrams.hybrid import fitted_state
from ..heads.torch_utils import evaluating
from ..models.network import MixedRadixNetwork
from .collator import padding_collator
from .label_texts import LabelTexts, required_tokenizer
from .metrics import rank_labels

# Chosen by hand.
VOCABULARY_EXAMPLES = 2**19
MEAN_EXAMPLES = 512
"""How many training examples give the n-gram vocabulary, and how many the mean of the backbone's features."""
MIX_FACTORS = (1.0, 0.35, 0.5, 0.7, 1.4, 2.0)
"""The factors that are tried on the n-grams' features. The first is the baseline, and wins a tie."""


@torch.no_grad()
def fit_hybrid_ngrams(
    model: MixedRadixNetwork, dataset: Examples, data_collator: Collator | None, batch_size: int
) -> None:
    """Fit the n-gram vocabulary, unless the model has none or has fitted it. Call it on all processes."""
    ngrams = model.ngrams
    if ngrams is None or ngrams.is_fitted:
        return
    tokenizer = required_tokenizer(model, "ngrams=True")  # The n-grams are found in the tokens' spellings.
    if is_read_once(dataset):
        raise ValueError("ngrams=True reads the data set twice, but this one can be read only once; pass a list")
    collator = padding_collator(model) if data_collator is None else data_collator

    def sample_batches(num_examples: int) -> Iterator[dict[str, Tensor]]:
        for batch in batches(shuffled_rows(dataset, num_examples), collator, batch_size):
            yield model.backbone_inputs(batch())

    state: dict[str, Tensor] = {}
    if not dist.is_initialized() or dist.get_rank() == 0:
        state = _fit_vocabulary(model, tokenizer, sample_batches(VOCABULARY_EXAMPLES), ngrams.width)
        # A DataLoader's items are whole batches, so the batches are counted too.
        num_batches = max(1, MEAN_EXAMPLES // batch_size)
        state["centre"] = _mean_features(model, itertools.islice(sample_batches(MEAN_EXAMPLES), num_batches))
    ngrams.load_state_dict(_from_first_process(state), strict=False)
    model.config.ngram_sizes = ngrams.sizes


def _fit_vocabulary(
    model: MixedRadixNetwork, tokenizer: PreTrainedTokenizerBase, inputs: Iterator[dict[str, Tensor]], width: int
) -> dict[str, Tensor]:
    """Return the n-gram module's state, for the n-grams of these batches and of any label texts."""
    example_ids = itertools.chain.from_iterable(map(_unpadded_token_ids, inputs))
    label_text_ids = []
    if model.reads_label_texts:
        label_text_ids = [ids.tolist() for ids in LabelTexts.of(model).token_ids]
    return fitted_state(tokenizer, itertools.islice(example_ids, VOCABULARY_EXAMPLES), label_text_ids, width)


def _unpadded_token_ids(inputs: dict[str, Tensor]) -> list[list[int]]:
    if "input_ids" not in inputs:
        raise ValueError(f"ngrams=True reads input_ids, but the examples have only {', '.join(inputs)}")
    input_ids = inputs["input_ids"].tolist()
    if "attention_mask" not in inputs:
        return input_ids
    masks = inputs["attention_mask"].tolist()
    return [list(itertools.compress(ids, mask)) for ids, mask in zip(input_ids, masks, strict=True)]


def _mean_features(model: MixedRadixNetwork, inputs: Iterator[dict[str, Tensor]]) -> Tensor:
    """Return the `[hidden]` mean of the backbone's pooled features."""
    with evaluating(model):
        features = [model.pooled(batch)[0].float().cpu() for batch in inputs]
    return torch.cat(features).mean(0)


def _from_first_process(state: dict[str, Tensor]) -> dict[str, Tensor]:
    objects = [state]
    if dist.is_initialized():
        dist.broadcast_object_list(objects)
    return objects[0]


@torch.no_grad()
def choose_mix(model: MixedRadixNetwork, features: Tensor, labels: Tensor) -> None:
    """Scale the n-grams' features by the factor with the best top-1 accuracy, if it clearly beats leaving them.

    Args:
        features: `[n, hidden]` of held-out examples: the backbone's, and then the n-grams'.
        labels: `[n, max labels]`.
    """
    ngrams = model.ngrams
    assert ngrams is not None
    backbone_features, ngram_features = features.split([len(ngrams.centre), ngrams.width], 1)
    hits = []
    for factor in MIX_FACTORS:
        mixed = torch.cat([backbone_features, factor * ngram_features], 1)
        hits.append(rank_labels(model.head, mixed, labels, k=1).hits[:, 0])
    correct = torch.stack(hits).float()  # [factors, n]
    differences = correct - correct[0]
    gains = differences.sum(1)
    standard_errors = differences.norm(dim=1)
    best = int((gains - standard_errors).argmax())
    if best != 0:
        ngrams.mix *= MIX_FACTORS[best]
