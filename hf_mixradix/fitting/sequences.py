"""A language model's default collator, which takes sequences of token ids as users have them."""

from collections.abc import Mapping
from typing import cast

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn

from ..backbones.batches import LABEL_COLUMNS, Batch, Example, label_column, padded
from ..backbones.inspection import max_length
from ..heads.labels import IGNORED
from ..models.network import MixedRadixNetwork
from .collator import pad_token_id


class SequenceCollator:
    """Pads on the right. An example is a dict, or just a sequence of ids; one that has no labels is its own.

    It holds no weights, since a DataLoader may copy it to its workers.
    """

    def __init__(self, model: MixedRadixNetwork) -> None:
        self.columns = {*model.input_names, *LABEL_COLUMNS, "shift_labels", "sample_weights", "attention_mask"}
        self.pad_token_id = pad_token_id(model)
        self.max_length = _learnt_positions(model)

    def __call__(self, items: list[Example | ArrayLike]) -> Batch:
        examples = [self._checked(item) for item in items]
        for example in examples:
            if example.keys() != examples[0].keys():
                raise ValueError(f"one example has {list(examples[0])} and another {list(example)}; give all the same")
        return padded(examples, self.columns, self.pad_token_id)

    def _checked(self, item: Example | ArrayLike) -> Example:
        given = item if isinstance(item, Mapping) else {"input_ids": item}
        example = {name: value for name, value in given.items() if name in self.columns}
        if "input_ids" not in example:
            return example
        ids = example["input_ids"] = _checked_ids("input_ids", example["input_ids"])
        if self.max_length is not None and len(ids) > self.max_length:
            raise ValueError(f"an example has {len(ids)} tokens, but the model has {self.max_length} positions; cut it")

        column = label_column(example)
        if column is None:
            is_token = torch.as_tensor(example.get("attention_mask", True)).bool()
            example["labels"] = torch.as_tensor(ids).where(is_token, IGNORED)
            return example
        labels = example[column] = _checked_ids(column, example[column])
        if len(labels) != len(ids):
            raise ValueError(
                f"an example has {len(ids)} input_ids and {len(labels)} {column}, but needs a label for each: the "
                f"token itself, which the model shifts, or {IGNORED}"
            )
        return example


def _checked_ids(name: str, ids: object) -> list[int] | Tensor:
    if type(ids) is list and ids and type(ids[0]) is int:  # The usual case, for which an array would be slow.
        return ids
    values = ids.cpu() if isinstance(ids, Tensor) else ids
    is_tuple_of_columns = isinstance(ids, tuple) and any(np.ndim(part) for part in ids)
    array = np.asarray(() if is_tuple_of_columns else values)
    if array.ndim != 1 or not array.size or array.dtype.kind not in "iu":
        raise ValueError(f"an example's {name} is {ids!r:.60}, but must be a list of at least one token id")
    return torch.from_numpy(array.astype(np.int64))


def _learnt_positions(model: MixedRadixNetwork) -> int | None:
    """Return the length limit of a model that has a row for each position. Any other can read beyond its own."""
    limit = max_length(model.backbone.base_model)
    tokens = cast(nn.Module, model.get_input_embeddings())
    tables = (module for module in model.backbone.modules() if type(module) is nn.Embedding and module is not tokens)
    return limit if any(table.num_embeddings == limit for table in tables) else None
