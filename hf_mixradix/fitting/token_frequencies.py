"""How often each token of a vocabulary occurs: guessed from its id, or counted in some sequences."""

from collections.abc import Iterable, Mapping

import torch
from torch import Tensor

from ..models.network import MixedRadixNetwork
from ..models.saving import source_processor

# Chosen by hand.
ZIPF_OFFSET = 300
"""About so many of the first ids are characters or reserved, and are in no order of frequency."""
SPECIAL_FREQUENCY = 0.01

SPECIAL_TOKENS = ("bos", "eos", "cls", "sep")


def guessed_frequencies(model: MixedRadixNetwork, num_tokens: int) -> Tensor:
    """Return positive `[tokens]` frequencies by Zipf's law: BPE, WordPiece and Unigram all list common tokens first."""
    frequencies = 1 / (torch.arange(num_tokens) + ZIPF_OFFSET)
    frequencies /= frequencies.sum()
    frequencies[[index for index in _special_ids(model) if 0 <= index < num_tokens]] += SPECIAL_FREQUENCY
    return frequencies


def _special_ids(model: MixedRadixNetwork) -> set[int]:
    """Return the tokens that any input may be given, wherever they lie in the vocabulary."""
    ids = set(model.config.prompt["ids"]) if model.config.prompt else set()
    for source in (model.config.get_text_config(), source_processor(model)):
        for name in SPECIAL_TOKENS:
            found = getattr(source, f"{name}_token_id", None)
            ids.update(found if isinstance(found, list) else [found])
    return ids - {None}


def counted_frequencies(batches: Iterable[Mapping[str, Tensor]], num_tokens: int) -> Tensor:
    """Return the `[tokens]` frequencies in some batches of `input_ids`, less each token's count in its top sequence.

    So no sequence gets more bits for its own tokens, and a loss that is measured on them holds for new ones.
    """
    totals = torch.zeros(num_tokens, dtype=torch.long)
    largest = torch.zeros_like(totals)
    for batch in batches:
        input_ids = torch.as_tensor(batch["input_ids"]).cpu()
        is_token = torch.ones_like(input_ids, dtype=torch.bool)
        if "attention_mask" in batch:
            is_token = torch.as_tensor(batch["attention_mask"]).cpu().bool()
        for ids, kept in zip(input_ids, is_token, strict=True):
            tokens, counts = ids[kept].long().unique(return_counts=True)
            totals[tokens] += counts
            largest[tokens] = largest[tokens].maximum(counts)
    return (totals - largest) / totals.sum().clamp_min(1)
