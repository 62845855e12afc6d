"""Examples as a data set of model inputs."""

from collections.abc import Collection, Sequence

import torch
from transformers import BaseImageProcessor, PreTrainedTokenizerBase

from ..heads.labels import IGNORED
from ..serving.inputs import opened_images
from ..tables.examples import Examples, Label

ModelInputs = dict[str, object]
"""One example's tokens or pixels, and its `labels`."""


class ExampleDataset(torch.utils.data.Dataset[ModelInputs]):
    """Tokenizes texts, or opens images, as they are read, so that only the texts or paths stay in memory.

    Args:
        known: If given, other labels are ignored.
    """

    def __init__(
        self,
        examples: Examples,
        processor: PreTrainedTokenizerBase | BaseImageProcessor,
        known: Collection[str] | None = None,
    ) -> None:
        self.examples = examples
        self.processor = processor
        self.known = known
        # `take` would join a column's chunks again for each batch.
        self.texts = examples.table["text"].combine_chunks()
        self.labels = examples.table["label"].combine_chunks()

    def __len__(self) -> int:
        return len(self.examples)

    def __getitem__(self, index: int) -> ModelInputs:
        return self._processed([self.texts[index].as_py()], [self.labels[index].as_py()])[0]

    def __getitems__(self, indices: Sequence[int]) -> list[ModelInputs]:
        """A DataLoader calls this for a whole batch, which the tokenizer takes much faster than single texts."""
        indices = list(indices)
        return self._processed(self.texts.take(indices).to_pylist(), self.labels.take(indices).to_pylist())

    def _processed(self, texts: list[str], labels: Sequence[Label]) -> list[ModelInputs]:
        if self.examples.are_images:
            inputs = self.processor(opened_images(texts), return_tensors="pt")
        else:
            inputs = self.processor(texts, truncation=True, return_attention_mask=False)
        columns = {**inputs, "labels": labels if self.known is None else list(map(self._if_known, labels))}
        return [dict(zip(columns, values, strict=True)) for values in zip(*columns.values(), strict=True)]

    def _if_known(self, label):
        if isinstance(label, list):
            return [one for one in label if one in self.known]
        return label if label in self.known else IGNORED
