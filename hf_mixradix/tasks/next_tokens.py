"""A language model's likeliest next tokens, with the tokens that a sequence already holds left out if asked."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from ..backbones.inspection import max_length
from ..codes.planner import whole_number
from ..fitting.collator import pad_token_id
from ..heads.head import MixedRadixClassificationHead
from ..heads.labels import IGNORED, checked_labels
from ..heads.scorer import TopK
from ..heads.torch_utils import without_training_mode
from ..models.network import MixedRadixNetwork


@torch.no_grad()
def next_tokens(
    model: MixedRadixNetwork,
    sequences: Sequence[Sequence[int] | Tensor],
    k: int = 10,
    *,
    exclude_seen: bool = False,
    batch_size: int = 128,
) -> TopK:
    """Return the `[sequences, k]` likeliest tokens to follow each sequence of ids, best first, on the CPU.

    The model reads as much of a sequence's end as it has positions for.

    Args:
        exclude_seen: Leave out every token of the sequence, read or not, as a recommender leaves out earlier items.
    """
    model = without_training_mode(model)
    k = whole_number("k", k, 1, model.head.num_labels)
    histories = [_checked_sequence(ids, index, model.head.num_labels) for index, ids in enumerate(sequences)]
    lengths = torch.tensor([len(history) for history in histories], dtype=torch.long)
    log_probs = torch.empty(len(histories), k)
    tokens = torch.empty(len(histories), k, dtype=torch.long)
    if not histories:
        return TopK(log_probs, tokens)

    for indices in lengths.argsort(stable=True).split(whole_number("batch_size", batch_size, 1)):
        batch = [histories[index] for index in indices.tolist()]
        seen = pad_sequence(batch, batch_first=True, padding_value=IGNORED) if exclude_seen else None
        head = model.head
        best = head.topk(_last_features(model, batch), k, full_scan=_scans(head), exclude=seen)
        log_probs[indices] = best.log_probs.cpu()
        tokens[indices] = best.labels.cpu()
    return type(best)(log_probs, tokens.masked_fill(log_probs.isneginf(), IGNORED))


def _scans(head: MixedRadixClassificationHead) -> bool:
    """A tree's search is tuned for its best five, so ten need its full scan. That of digits adapts to any `k`."""
    return not head.plan.options.vocabulary


def _checked_sequence(ids: object, index: int, vocabulary: int) -> Tensor:
    is_list = isinstance(ids, Sequence) and not isinstance(ids, str)
    if not (is_list or getattr(ids, "ndim", 0) == 1) or not len(ids):  # type: ignore[arg-type]
        raise ValueError(f"sequence {index} is {ids!r:.60}, but each must be a list of at least one token id")
    try:
        checked = checked_labels(ids, [len(ids)], (vocabulary,)).cpu()  # type: ignore[arg-type]
    except ValueError:
        checked = None
    if checked is None or (checked == IGNORED).any():
        raise ValueError(f"sequence {index} is {ids!r:.60}, but must hold only token ids from 0 to {vocabulary - 1}")
    return checked


def _last_features(model: MixedRadixNetwork, histories: list[Tensor]) -> Tensor:
    """Return the `[sequences, hidden]` features at each sequence's last token."""
    limit = max_length(model.backbone.base_model)
    if limit is not None and limit > 0:
        histories = [history[-limit:] for history in histories]
    input_ids = pad_sequence(histories, batch_first=True, padding_value=pad_token_id(model))
    lengths = torch.tensor([len(history) for history in histories])
    mask = torch.arange(input_ids.shape[1]) < lengths[:, None]
    inputs = model.backbone_inputs({"input_ids": input_ids, "attention_mask": mask.long()})
    features, _ = model.encode({**inputs, "use_cache": False} if "use_cache" in model.input_names else inputs)
    return features[torch.arange(len(histories)), lengths - 1]


def rank_unseen(
    head: MixedRadixClassificationHead,
    features: Tensor,
    input_ids: Tensor,
    mask: Tensor | None,
    targets: Tensor,
    k: int,
) -> TopK:
    """Return each position's `[batch, length, k]` best tokens, without those at or before it in its sequence.

    Args:
        features: `[batch, length, hidden]`.
        mask: `[batch, length]`, 0 at padding.
        targets: `[batch, length]`. A position whose target is -100 is not ranked, and gets that for its tokens.
    """
    sequences, positions = (targets != IGNORED).nonzero(as_tuple=True)
    is_seen = torch.arange(input_ids.shape[1], device=positions.device) <= positions[:, None]
    if mask is not None:
        is_seen &= mask[sequences].bool()
    seen = input_ids[sequences].where(is_seen, IGNORED)
    best = head.topk(features[sequences, positions], k, full_scan=_scans(head), exclude=seen)

    log_probs = best.log_probs.new_full((*targets.shape, k), -torch.inf)
    tokens = best.labels.new_full((*targets.shape, k), IGNORED)
    log_probs[sequences, positions] = best.log_probs
    tokens[sequences, positions] = best.labels
    return TopK(log_probs, tokens.masked_fill(log_probs.isneginf(), IGNORED))
