"""Running a frozen backbone over a training set once, so that the head can train without it."""

from collections.abc import Iterable, Iterator, Mapping
from typing import cast

from torch import Tensor

from ..backbones.batches import Collator, Example, Examples, column_values, row_count
from ..models.network import MixedRadixNetwork
from .dataset_encoder import MAX_SAMPLE_VALUES, DatasetEncoder
from .dataset_labels import check_class_names


def precompute_features(
    model: MixedRadixNetwork,
    dataset: Examples,
    data_collator: Collator | None = None,
    *,
    batch_size: int = 32,
    progress: bool = True,
) -> list[dict[str, Tensor]]:
    """Run the backbone once, and return examples of `features` and `labels`, in order, that train the head alone."""
    if model.is_per_position:
        raise ValueError("precompute_features needs one label for each row, but this model has pooling='none'")
    limit = MAX_SAMPLE_VALUES // model.head.hidden_size
    too_many = f"dataset has {limit:,} rows or more, whose features would pass 4 GiB; train on the rows themselves"
    if (row_count(dataset) or 0) >= limit:
        raise ValueError(too_many)
    check_class_names(model, dataset)
    copied: dict[str, list[Tensor]] = {"sample_weights": []}
    if model.ngrams:  # They are cheap, and are trained, so they are found again from the tokens.
        copied["input_ids"] = []

    def copying_columns() -> Iterator[Example]:
        for item in cast(Iterable[Example], dataset):
            if isinstance(item, Mapping):
                for name in copied.keys() & item.keys():
                    copied[name] += column_values(item, name)
            yield item

    encoder = DatasetEncoder(model, data_collator, batch_size, progress, ngrams=False)
    features, labels = encoder.features(copying_columns(), limit, "Encoding", row_count(dataset))
    if len(features) >= limit:
        raise ValueError(too_many)
    if labels is None:
        raise ValueError("precompute_features needs rows with a column named labels, label or label_ids")
    if model.ngrams and not copied["input_ids"]:
        raise ValueError("with ngrams=True, precompute_features needs rows that hold their input_ids")
    columns = {"features": features, "labels": labels} | {name: values for name, values in copied.items() if values}
    return [dict(zip(columns, values, strict=True)) for values in zip(*columns.values(), strict=True)]
