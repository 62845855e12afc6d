"""A vocabulary of digits at up to ten million tokens, on synthetic sequences: memory, a step, and the best ten.

    OMP_NUM_THREADS=1 python -m benchmarks.many_tokens

Each size runs in a process of its own, so that its peak memory is its own. A sequence keeps to one of 1,000 topics,
within which the tokens have Zipf's frequencies.
"""

import multiprocessing
import resource
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import torch
import transformers
from torch import Tensor
from transformers import GPT2Config, TrainerCallback, TrainingArguments

from hf_mixradix import MixedRadixForCausalLM, MixedRadixTrainer

from .common import cycling, milliseconds, parser, percent, report, state_megabytes
from .results import Measurements
from .words import BATCH_SIZE, LENGTH, ONE_PASS, SIZES

TOPICS = 1000
SEQUENCES = 16_000
QUERIES = 128


class StepTimes(TrainerCallback):
    def __init__(self) -> None:
        self.ends: list[float] = []

    def on_step_end(self, *args: Any, **kwargs: Any) -> None:
        self.ends.append(time.process_time())


def sequences(num_tokens: int, count: int) -> Tensor:
    ranks = (num_tokens // TOPICS) ** torch.rand(count, LENGTH)
    return (ranks.long() - 1) * TOPICS + torch.randint(TOPICS, (count, 1))


def peak_gigabytes() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9


def trained_model(num_tokens: int) -> tuple[MixedRadixForCausalLM, Measurements]:
    transformers.set_seed(0)
    data = sequences(num_tokens, SEQUENCES)
    config = GPT2Config(vocab_size=num_tokens, **SIZES, **ONE_PASS)
    start = time.process_time()
    model = MixedRadixForCausalLM.from_config(config, vocabulary="digits")
    times = StepTimes()
    with tempfile.TemporaryDirectory() as folder:
        quiet = {"save_strategy": "no", "logging_strategy": "no", "disable_tqdm": True, "use_cpu": True}
        args = TrainingArguments(
            folder, num_train_epochs=1, per_device_train_batch_size=BATCH_SIZE, learning_rate=3e-3, **quiet
        )
        MixedRadixTrainer(model, args, train_dataset=list(data), callbacks=[times]).train()
    steps = torch.tensor(times.ends, dtype=torch.float64).diff().tolist()
    return model.eval(), {
        "before the first step, CPU s": times.ends[0] - start,
        "a step, CPU ms": 1000 * statistics.median(steps),
        "peak memory in training, GB": peak_gigabytes(),
        "model, MB": state_megabytes(model),
    }


@torch.no_grad()
def measure(num_tokens: int) -> Measurements:
    with torch.enable_grad():
        model, training = trained_model(num_tokens)
    test = sequences(num_tokens, QUERIES)
    features = model.encode({"input_ids": test})[0][:, -1].contiguous()
    exact_log_probs, exact = model.head.topk(features, 10, exact=True)
    log_probs, found = model.head.topk(features, 10)
    calls = {
        "the best ten, ms": cycling(lambda one: model.head.topk(one, 10), features, 1),
        "from 64 tokens to the best ten unseen, ms": cycling(
            lambda one: model.next_tokens(list(one), exclude_seen=True), test, 1
        ),
    }
    return {
        "tokens": num_tokens,
        **training,
        **milliseconds(calls),
        "of the exact ten found, %": percent((exact[:, :, None] == found[:, None]).any(2)),
        "mean error of the top log-probability": float((log_probs - exact_log_probs)[:, 0].abs().mean()),
        "of the ten in the right topic, %": percent(found % TOPICS == test[:, :1] % TOPICS),
    }


def main() -> None:
    arguments = parser(__doc__)
    arguments.add_argument("--tokens", nargs="+", type=int, default=[100_000, 10_000_000])
    args = arguments.parse_args()
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as processes:
        rows = list(processes.map(measure, args.tokens))
    report(args, "many_tokens", ["tokens"], rows)


if __name__ == "__main__":
    main()
