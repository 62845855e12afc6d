"""A word-level language model from scratch: stock, with our sampled loss, and with a vocabulary of digits.

    OMP_NUM_THREADS=1 THP_MEM_ALLOC_ENABLE=1 python -m benchmarks.words --data DATA

All make one pass over the same words of `wiki_categories`, with the same backbone, batches and schedule.
The second variable gives torch huge pages, which spare the stock model many page faults.
"""

import collections
import gzip
import json
import math
import re
import statistics
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import torch
import torch.nn.functional as F
import transformers
from torch import Tensor
from transformers import GPT2Config, GPT2LMHeadModel, PreTrainedModel, Trainer, TrainingArguments

from hf_mixradix import MixedRadixForCausalLM, MixedRadixTrainer
from hf_mixradix.heads.tree.negatives import smoothed_counts

from .common import parameter_count, parser, report, state_megabytes
from .results import Measurements

TRAINING_WORDS = 800_000
EVALUATION_WORDS = 2**15
MIN_COUNT = 5
"""A word that the whole training file has less often is unknown."""
LENGTH = 64
BATCH_SIZE = 32
SIZES = {"n_embd": 64, "n_layer": 2, "n_head": 2, "n_positions": LENGTH, "bos_token_id": None, "eos_token_id": None}
ONE_PASS = {"embd_pdrop": 0.0, "resid_pdrop": 0.0, "attn_pdrop": 0.0, "activation_function": "gelu"}


class System(NamedTuple):
    rate: float
    """The best on the validation words, of those that docs/benchmarks.md lists."""
    is_stock: bool = False
    vocabulary: str | None = None
    backbone: dict[str, object] = ONE_PASS


SYSTEMS = {
    "stock": System(4e-3, is_stock=True),
    "rows": System(4e-3),
    "digits": System(4e-3, vocabulary="digits"),
    "rows, plain GPT2Config": System(4e-3, backbone={}),
    "digits, plain GPT2Config": System(4e-3, vocabulary="digits", backbone={}),
}


def read_words(path: Path) -> list[str]:
    with gzip.open(path, "rt", encoding="utf-8") as lines:
        texts = [json.loads(line)["text"].lower() for line in lines]
    return [word for text in texts for word in [*re.findall(r"\w+|[^\w\s]", text), "<end>"]]


def read_splits(folder: Path) -> tuple[dict[str, Tensor], int]:
    """Return each split as `[sequences, LENGTH]` ids, and the size of the vocabulary."""
    words = {name: read_words(folder / f"{name}.jsonl.gz") for name in ("train", "validation", "test")}
    known = sorted(word for word, count in collections.Counter(words["train"]).items() if count >= MIN_COUNT)
    ids = {word: index for index, word in enumerate(known, start=1)}
    splits = {}
    for name, text in words.items():
        count = TRAINING_WORDS if name == "train" else EVALUATION_WORDS
        splits[name] = torch.tensor([ids.get(word, 0) for word in text[:count]]).view(-1, LENGTH)
    return splits, 1 + len(ids)


def stock_model(config: GPT2Config, train: Tensor) -> GPT2LMHeadModel:
    """Return the stock model, with an output bias that starts as ours does."""
    model = GPT2LMHeadModel(config)
    counts = smoothed_counts(train.flatten().bincount(minlength=config.vocab_size))
    model.lm_head.bias = torch.nn.Parameter((counts / counts.sum()).log())
    return model


@torch.no_grad()
def perplexity(model: PreTrainedModel, sequences: Tensor) -> float:
    """Every word is scored exactly, and by the same code for each system."""
    model.eval()
    losses = []
    for batch in sequences.split(4):
        logits = model(input_ids=batch).logits[:, :-1]
        losses.append(F.cross_entropy(logits.flatten(0, 1), batch[:, 1:].flatten()))
    return math.exp(torch.stack(losses).mean())


def trial(system: System, splits: dict[str, Tensor], num_words: int, rate: float, seed: int) -> dict[str, float]:
    """The time is that of building the model and of all of `train()`."""
    examples = [{"input_ids": ids, "labels": ids} for ids in splits["train"].tolist()]
    config = GPT2Config(vocab_size=num_words, **SIZES, **system.backbone)
    transformers.set_seed(seed)
    with tempfile.TemporaryDirectory() as folder:
        options = {"save_strategy": "no", "logging_strategy": "no", "disable_tqdm": True, "use_cpu": True, "seed": seed}
        args = TrainingArguments(
            folder, num_train_epochs=1, per_device_train_batch_size=BATCH_SIZE, learning_rate=rate, **options
        )
        start = time.process_time()
        if system.is_stock:
            model = stock_model(config, splits["train"])
            table = model.lm_head
            trainer = Trainer(model, args, train_dataset=examples)
        else:
            model = MixedRadixForCausalLM.from_config(config, vocabulary=system.vocabulary)
            table = model.head.tree.rows
            trainer = MixedRadixTrainer(model, args, train_dataset=examples)
        trainer.train()
        seconds = time.process_time() - start
    return {
        "validation perplexity": perplexity(model, splits["validation"]),
        "test perplexity": perplexity(model, splits["test"]),
        "CPU s": seconds,
        "table's trained weights": parameter_count(table),
        "table, MB": state_megabytes(table),
    }


def cached_trial(
    cache: Path, system: System, splits: dict[str, Tensor], num_words: int, rate: float, seed: int
) -> dict[str, float]:
    """A trial of the stock model takes minutes, so it is kept."""
    if not system.is_stock:
        return trial(system, splits, num_words, rate, seed)
    file = cache / f"words-stock-{rate}-{seed}.json"
    if not file.exists():
        cache.mkdir(parents=True, exist_ok=True)
        file.write_text(json.dumps(trial(system, splits, num_words, rate, seed)))
    return json.loads(file.read_text())


def main() -> None:
    arguments = parser(__doc__, data=True)
    arguments.add_argument("--systems", nargs="+", choices=SYSTEMS, default=list(SYSTEMS))
    arguments.add_argument("--seeds", type=int, default=3)
    arguments.add_argument("--tune", nargs="+", type=float, help="print the validation perplexity at these rates")
    args = arguments.parse_args()
    transformers.logging.set_verbosity_error()
    splits, num_words = read_splits(args.data / "wiki_categories")

    rows: list[Measurements] = []
    stock_seconds = math.nan
    for name in args.systems:
        system = SYSTEMS[name]
        for rate in args.tune or ():
            result = cached_trial(args.cache, system, splits, num_words, rate, seed=0)
            print(f"{name} at {rate}: {result['validation perplexity']:.1f} in {result['CPU s']:.0f} s", flush=True)
        if args.tune:
            continue
        trials = [cached_trial(args.cache, system, splits, num_words, system.rate, seed) for seed in range(args.seeds)]
        means = {column: statistics.fmean(result[column] for result in trials) for column in trials[0]}
        if system.is_stock:
            stock_seconds = means["CPU s"]
        perplexities = [result["test perplexity"] for result in trials]
        means["range over seeds"] = max(perplexities) - min(perplexities)
        means["times as fast"] = stock_seconds / means["CPU s"]
        rows.append({"system": name, "seeds": args.seeds, **means})
    if rows:
        report(args, "words", ["system"], rows)


if __name__ == "__main__":
    main()
