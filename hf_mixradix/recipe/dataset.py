"""Examples as a data set of model inputs."""

from collections.abc import Sequence

import torch
from transformers import BaseImageProcessor, PreTrainedTokenizerBase

from ..backbones.batches import Example
from ..serving.inputs import opened_images
from ..tables.examples import Examples, Label
from ..tasks.base import MixedRadixModel


class ExampleDataset(torch.utils.data.Dataset[Example]):
    """Tokenizes texts, or opens images, as they are read, so that only the texts or paths stay in memory.

    Args:
        model: Only its `processing_class` is used.
        labelled: Whether each item has its `labels`, by name.
    """

    def __init__(self, examples: Examples, model: MixedRadixModel, labelled: bool = True) -> None:
        processor = model.processing_class
        if not isinstance(processor, PreTrainedTokenizerBase | BaseImageProcessor):
            raise ValueError("the model needs its tokenizer or image processor as processing_class")
        self.processor = processor
        self.labelled = labelled
        # `take` would join a column's chunks again for each batch.
        self.texts = examples.table["text"].combine_chunks()
        self.labels = examples.table["label"].combine_chunks()

    def __len__(self) -> int:
        return len(self.texts)

    def __getitem__(self, index: int) -> Example:
        return self._processed([self.texts[index].as_py()], [self.labels[index].as_py()])[0]

    def __getitems__(self, indices: Sequence[int]) -> list[Example]:
        """A DataLoader calls this for a whole batch, which the tokenizer takes much faster than single texts."""
        indices = list(indices)
        return self._processed(self.texts.take(indices).to_pylist(), self.labels.take(indices).to_pylist())

    def _processed(self, texts: list[str], labels: list[Label]) -> list[Example]:
        if isinstance(self.processor, BaseImageProcessor):
            columns = dict(self.processor(opened_images(texts), return_tensors="pt"))
        else:
            columns = dict(self.processor(texts, truncation=True, return_attention_mask=False))
        if self.labelled:
            columns["labels"] = labels
        return [dict(zip(columns, values, strict=True)) for values in zip(*columns.values(), strict=True)]
