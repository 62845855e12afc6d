"""Compressing the multilingual backbone's token table, which is four fifths of its weights, before it is fine-tuned.

The layers above then learn to read the digits, the optimizer keeps no state for the table, and the model that is
calibrated is the one that is served.
"""

import torch

from ..backbones.batches import batches, shuffled_rows
from ..fitting import embedding_compression as embeddings
from ..fitting.collator import padding_collator
from ..fitting.compression import TOKEN_BITS
from ..fitting.token_frequencies import counted_frequencies, guessed_frequencies
from ..messages import say
from ..tables.examples import Examples
from ..tasks.base import MixedRadixModel
from .dataset import ExampleDataset
from .held_out import ENCODING_BATCH_SIZE

# Chosen by hand.
MIN_TOKENS = 2**17
"""The English backbone's table is smaller, and is left to learn."""
COUNTED_EXAMPLES = 2**15
"""The tokens that are common in so many examples get more bits."""


@torch.no_grad()
def compress_large_token_table(model: MixedRadixModel, examples: Examples) -> None:
    """Write the backbone's input embedding as digits, in place, if it is large. It learns nothing from then on."""
    stock = embeddings.stock_embedding(model)
    if stock is None or stock.num_embeddings < MIN_TOKENS or not embeddings.takes_digits(model, stock):
        return
    say(f"Compressing the backbone's table of {stock.num_embeddings:,} tokens.")
    sample = shuffled_rows(ExampleDataset(examples, model, labelled=False), COUNTED_EXAMPLES)
    inputs = (batch() for batch in batches(sample, padding_collator(model), ENCODING_BATCH_SIZE))
    frequencies = guessed_frequencies(model, stock.num_embeddings) + counted_frequencies(inputs, stock.num_embeddings)
    model.backbone = embeddings.with_digit_embedding(model, frequencies, min(TOKEN_BITS))
    model.sync_config()
