"""A small GPT-2 learns Python's standard library from scratch: as it comes, and with its vocabulary as digits."""

import collections
import math
import random
import re
import sysconfig
import tempfile
import time
from pathlib import Path

import torch
import transformers
from torch import Tensor
from transformers import GPT2Config, GPT2LMHeadModel, PreTrainedModel, Trainer, TrainingArguments

from ..heads.tree.negatives import smoothed_counts
from ..tasks.causal_lm import MixedRadixForCausalLM
from ..training.trainer import MixedRadixTrainer

# Chosen by hand, so that this takes about twenty seconds.
VOCABULARY = 20_000
LENGTH = 32
BATCH_SIZE = 16
TESTED_SEQUENCES = 128
LEARNING_RATE = 4e-3
SIZES = {"n_embd": 64, "n_layer": 1, "n_head": 2, "n_positions": LENGTH}


def library_sequences() -> Tensor:
    """Return the words and marks of the library's modules, as shuffled `[sequences, LENGTH]` ids. A rare one is 0."""
    files = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    words = [word for file in files for word in re.findall(r"\w+|\S", file.read_text("utf-8", errors="replace"))]
    commonest = collections.Counter(words).most_common(VOCABULARY - 1)
    ids = {word: index for index, (word, _) in enumerate(commonest, start=1)}
    tokens = [ids.get(word, 0) for word in words]
    sequences = [tokens[first : first + LENGTH] for first in range(0, len(tokens) - LENGTH, LENGTH)]
    random.Random(0).shuffle(sequences)
    return torch.tensor(sequences)


def _report(name: str, model: PreTrainedModel, trainer_class: type[Trainer], train: Tensor, test: Tensor) -> None:
    examples = [{"input_ids": ids, "labels": ids} for ids in train.tolist()]
    with tempfile.TemporaryDirectory() as folder:
        args = TrainingArguments(
            folder,
            num_train_epochs=1,
            per_device_train_batch_size=BATCH_SIZE,
            learning_rate=LEARNING_RATE,
            save_strategy="no",
            disable_tqdm=True,
            use_cpu=True,
        )
        trainer = trainer_class(model, args, train_dataset=examples)
        trainer.remove_callback(transformers.PrinterCallback)
        start = time.perf_counter()
        trainer.train()
        seconds = time.perf_counter() - start
    with torch.no_grad():
        losses = [model.eval()(input_ids=batch, labels=batch).loss for batch in test.split(BATCH_SIZE)]
    perplexity = math.exp(torch.stack(losses).mean())
    print(f"{name:<12}{model.num_parameters():>12,}{seconds:>9.1f} s{perplexity:>12.0f}", flush=True)


def learn_tokens(num_tokens: int) -> None:
    """Train both models on the same tokens, from the same biases, and print their sizes, times and perplexities."""
    sequences = library_sequences()
    test = sequences[:TESTED_SEQUENCES]
    train = sequences[TESTED_SEQUENCES:][: math.ceil(num_tokens / LENGTH)]
    config = GPT2Config(vocab_size=VOCABULARY, bos_token_id=None, eos_token_id=None)
    config.update(SIZES)
    print(f"Learning {train.numel():,} tokens of Python's library from scratch, with a vocabulary of {VOCABULARY:,}.")
    print("model         parameters   training  perplexity", flush=True)
    _report("digits", MixedRadixForCausalLM.from_config(config, vocabulary="digits"), MixedRadixTrainer, train, test)

    stock = GPT2LMHeadModel(config)
    stock.loss_type = "ForCausalLM"  # The default, which would otherwise come with a warning.
    counts = smoothed_counts(train.flatten().bincount(minlength=VOCABULARY))
    stock.lm_head.bias = torch.nn.Parameter((counts / counts.sum()).log())
    _report("stock", stock, Trainer, train, test)
