"""For a model with `ngrams=True`: choosing its n-grams from the training rows, and their weight on held-out ones."""

import itertools
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ..backbones.batches import Collator, batches, is_read_once, shuffled_rows
from ..backbones.ngrams.hybrid import fitted_state
from ..heads.torch_utils import evaluating
from ..models.network import MixedRadixNetwork
from ..models.saving import source_processor
from .collator import padding_collator
from .label_texts import LabelTexts
from .metrics import rank_labels

VOCABULARY_ROWS = 2**19
CENTRE_ROWS = 512
MIXES = (1.0, 0.35, 0.5, 0.7, 1.4, 2.0)


@torch.no_grad()
def fit_hybrid_ngrams(model: MixedRadixNetwork, dataset: Any, data_collator: Collator | None, batch_size: int) -> None:
    """Choose the n-grams, unless the model has none or has chosen them. With several processes, call it on all."""
    if model.ngrams is None or model.ngrams.is_fitted:
        return
    if (tokenizer := source_processor(model)) is None:
        raise ValueError(
            "ngrams=True needs the tokenizer, to spell its tokens: pass processing_class to the Trainer, "
            "or set model.processing_class"
        )
    if is_read_once(dataset):
        raise ValueError("ngrams=True reads the data set twice, but this one can be read only once; pass a list")

    def inputs(count: int) -> Iterator[dict[str, Tensor]]:
        pending = batches(shuffled_rows(dataset, count), data_collator or padding_collator(model), batch_size)
        return (model.backbone_inputs(batch()) for batch in pending)

    shared: list[dict[str, Tensor]] = [{}]
    if not dist.is_initialized() or dist.get_rank() == 0:
        rows = itertools.chain.from_iterable(map(_token_rows, inputs(VOCABULARY_ROWS)))
        texts = [row.tolist() for row in LabelTexts.of(model).rows] if model.reads_label_texts else []
        state = fitted_state(tokenizer, itertools.islice(rows, VOCABULARY_ROWS), texts, model.ngrams.width)
        with evaluating(model):
            sample = itertools.islice(inputs(CENTRE_ROWS), max(1, CENTRE_ROWS // batch_size))
            centre = torch.cat([model.pooled(batch)[0].float().cpu() for batch in sample]).mean(0)
        shared = [state | {"centre": centre}]
    if dist.is_initialized():
        dist.broadcast_object_list(shared)
    model.ngrams.load_state_dict(shared[0], strict=False)
    model.config.ngram_sizes = model.ngrams.sizes


def _token_rows(inputs: dict[str, Tensor]) -> list[list[int]]:
    if "input_ids" not in inputs:
        raise ValueError(f"ngrams=True reads input_ids, but the rows have only {', '.join(inputs)}")
    ids, mask = inputs["input_ids"], inputs.get("attention_mask", torch.ones_like(inputs["input_ids"]))
    return [list(itertools.compress(row, kept)) for row, kept in zip(ids.tolist(), mask.tolist(), strict=True)]


@torch.no_grad()
def choose_mix(model: MixedRadixNetwork, features: Tensor, labels: Tensor) -> None:
    """Scale the n-grams' features by the one of `MIXES` that gets most examples right, if that is clearly not 1."""
    ngrams = model.ngrams
    assert ngrams is not None
    dense, sparse = features.split([len(ngrams.centre), ngrams.width], 1)
    rankings = [rank_labels(model.head, torch.cat([dense, mix * sparse], 1), labels, k=1) for mix in MIXES]
    right = torch.stack([ranked.hits[:, 0] for ranked in rankings]).float()
    changes = right - right[0]
    best = int((changes.sum(1) - changes.norm(dim=1)).argmax())  # The gain, less its standard error.
    if best:
        ngrams.mix *= MIXES[best]
