"""The head on a GPU, through its public calls, beside the best flat head: top-5, a training step, and sampling.

The flat head has our rows and is handed our queries ready made, so it is spared the projection. It may use TF32.
Then whole models with random weights: Trainer steps, and `generate`. On a CPU all this runs too, without CUDA graphs.
Only the flat head is captured in one; ours always runs eagerly.
"""

import argparse
import contextlib
import copy
import functools
import gc
import itertools
import math
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
import transformers as tf
from torch import Tensor, nn

import hf_mixradix as mr
from hf_mixradix import MixedRadixClassificationHead, RowAdamW, head_learning_rate

from .common import TimedCall, cycling, hit_rates, milliseconds, parser, percent, report, wait_for_gpu
from .results import Measurements
from .synthetic import Labels

DTYPES = {"bf16": torch.bfloat16, "fp32": torch.float32}
BATCH_SIZE = 256
TIMED_BATCHES = 16
TEST_EXAMPLES = 4096
POLICY_WIDTH = 128
GENERATED_TOKENS = 32

Step = Callable[[Tensor, Tensor], None]
"""A training step on inputs and their labels."""


@contextlib.contextmanager
def tf32() -> Iterator[None]:
    torch.set_float32_matmul_precision("high")
    try:
        yield
    finally:
        torch.set_float32_matmul_precision("highest")


def held_bytes() -> int:
    """Return the GPU's reserved memory, which includes that of graphs."""
    return torch.cuda.memory_reserved() if torch.cuda.is_available() else 0


def release() -> None:
    gc.collect()  # Old graphs and heads must be freed before another capture, and not during it.
    torch.cuda.empty_cache()


def in_cuda_graph(call: Callable[..., object], *examples: Tensor) -> Callable[..., object]:
    """Return `call` for inputs shaped like `examples`, with all its kernels launched at once."""
    if not examples[0].is_cuda:
        return call
    inputs = [example.clone() for example in examples]
    graph = torch.cuda.CUDAGraph()
    with tf32():
        call(*inputs)
        release()
        with torch.cuda.graph(graph):
            result = call(*inputs)

    # The graph reads what `call` holds, such as an optimizer's state, so that must not be freed.
    def replay(*given: Tensor, kept: object = call) -> object:
        for own, new in zip(inputs, given, strict=True):
            own.copy_(new)
        graph.replay()
        return result

    return replay


def warm_milliseconds(calls: dict[str, TimedCall]) -> dict[str, float]:
    """Time calls once their kernels are compiled."""
    for call in calls.values():
        for counter in range(3):
            call(counter)
    return milliseconds(calls, 0.15)


def flat_copy(head: MixedRadixClassificationHead) -> nn.Linear:
    flat = nn.Linear(head.plan.width, head.num_labels, device=head.device, dtype=head.scorer.dtype)
    flat.load_state_dict(head.tree.rows.state_dict())
    return flat


@torch.no_grad()
def prediction(head: MixedRadixClassificationHead, data: Labels, batch_size: int) -> Measurements:
    features, labels = data.draw(TIMED_BATCHES * BATCH_SIZE)
    features = features.to(head.scorer.dtype)
    exact = copy.deepcopy(head).float().topk(features, 5, exact=True).labels
    found = head.topk(features, 5).labels

    flat = flat_copy(head)
    queries = head.tree.queries(features)

    def flat_top5(batch: Tensor) -> object:
        return flat(batch).topk(5)

    calls = {
        "ours": cycling(lambda batch: head.topk(batch, 5), features, batch_size),
        "noise": cycling(lambda batch: head.topk(batch, 5), torch.randn_like(features), batch_size),
        "graph": cycling(in_cuda_graph(flat_top5, queries[:batch_size]), queries, batch_size),
    }
    times = warm_milliseconds(calls)
    with tf32():
        times |= warm_milliseconds({"eager": cycling(flat_top5, queries, batch_size)})
    best_flat = min(times["eager"], times["graph"])
    return {
        "batch": batch_size,
        "top-1": hit_rates(found, labels)["top-1"],
        "exact top-1": hit_rates(exact, labels)["top-1"],
        "agreement, %": hit_rates(found, exact[:, 0])["top-1"],
        "ms": times["ours"],
        "times as fast as eager flat": times["eager"] / times["ours"],
        "times as fast as best flat": best_flat / times["ours"],
        "times as fast as best flat, on OOD inputs": best_flat / times["noise"],
    }


def take_step(loss: Callable[..., Tensor], optimizer: torch.optim.Optimizer, features: Tensor, labels: Tensor) -> None:
    loss(features.detach().requires_grad_(), labels).backward()
    optimizer.step()
    optimizer.zero_grad()


class Learner(NamedTuple):
    step: Step
    inputs: Tensor
    """Its training inputs, `[steps, batch, width]`."""
    predict: Callable[[], Tensor]
    """Returns its five best labels for each test example."""


class Outcome(NamedTuple):
    step_ms: float
    memory_bytes: float
    top_1: float


def train_and_time(make_learner: Callable[[], Learner], labels: Tensor, test_labels: Tensor) -> Outcome:
    """Train on `[steps, batch]` labels once, and then time further steps, launched back to back."""
    release()
    bytes_before = held_bytes()
    learner = make_learner()
    steps = len(labels)

    def ten_steps(counter: int) -> None:
        for index in range(10 * counter, 10 * counter + 10):
            learner.step(learner.inputs[index % steps], labels[index % steps])

    for counter in range(steps // 10):
        ten_steps(counter)
    memory = held_bytes() - bytes_before
    with torch.no_grad():
        top_1 = hit_rates(learner.predict(), test_labels)["top-1"]
    step_ms = milliseconds({"steps": ten_steps}, 0.2, rounds=1)["steps"] / 10
    return Outcome(step_ms, memory if memory else math.nan, top_1)


def training(start: MixedRadixClassificationHead, data: Labels, steps: int) -> Measurements:
    """Train copies of a placed head for the same steps: as ours, and as a flat head in and out of a CUDA graph."""
    rate = head_learning_rate(start)
    features, labels = data.draw(steps, BATCH_SIZE)
    test_features, test_labels = data.draw(TEST_EXAMPLES)
    features = features.to(start.scorer.dtype)
    test_features = test_features.to(start.scorer.dtype)
    with torch.no_grad():
        queries = start.tree.queries(features)
        test_queries = start.tree.queries(test_features).split(BATCH_SIZE)

    def our_learner() -> Learner:
        head = copy.deepcopy(start).train()
        step = functools.partial(take_step, lambda x, y: head(x, y).loss, RowAdamW(head, lr=rate))
        return Learner(step, features, lambda: head.topk(test_features, 5).labels)

    def flat_learner(graphed: bool) -> Learner:
        layer = flat_copy(start)
        capturable = graphed and features.is_cuda
        optimizer = torch.optim.AdamW(layer.parameters(), rate / 4, weight_decay=0, fused=True, capturable=capturable)
        step = functools.partial(take_step, lambda x, y: F.cross_entropy(layer(x), y), optimizer)
        step = in_cuda_graph(step, queries[0], labels[0]) if graphed else tf32()(step)
        return Learner(step, queries, lambda: torch.cat([layer(batch).topk(5).indices for batch in test_queries]))

    ours = train_and_time(our_learner, labels, test_labels)
    eager = train_and_time(lambda: flat_learner(graphed=False), labels, test_labels)
    graphed = train_and_time(lambda: flat_learner(graphed=True), labels, test_labels)
    return {
        "ms a step": ours.step_ms,
        "times as fast as eager flat": eager.step_ms / ours.step_ms,
        "times as fast as flat in a graph": graphed.step_ms / ours.step_ms,
        "share of flat's memory": ours.memory_bytes / min(eager.memory_bytes, graphed.memory_bytes),
        "top-1": ours.top_1,
        "flat top-1": eager.top_1,
    }


def actions(device: torch.device, batch_size: int, **options: Any) -> Measurements:
    """Time what reinforcement learning calls: a sample with its log-probability, and that of an old one's gradient."""
    head = MixedRadixClassificationHead(POLICY_WIDTH, **options).to(device)
    flat = nn.Linear(POLICY_WIDTH, head.num_labels, device=device)
    features = torch.randn(batch_size, POLICY_WIDTH, device=device)
    taken = torch.randint(head.num_labels, (batch_size,), device=device)

    @torch.no_grad()
    def act(policy: Callable[[Tensor], torch.distributions.Distribution], features: Tensor) -> Tensor:
        distribution = policy(features)
        return distribution.log_prob(distribution.sample())

    def learn(policy: Callable[[Tensor], torch.distributions.Distribution]) -> None:
        policy(features).log_prob(taken).sum().backward()

    def categorical(features: Tensor) -> torch.distributions.Categorical:
        return torch.distributions.Categorical(logits=flat(features), validate_args=False)

    graph = in_cuda_graph(functools.partial(act, categorical), features)
    calls = {
        "graph": lambda _: graph(features),
        "ours": lambda _: act(head.distribution, features),
        "ours learns": lambda _: learn(head.distribution),
        "flat": lambda _: act(categorical, features),
        "flat learns": lambda _: learn(categorical),
    }
    times = warm_milliseconds(calls)
    return {
        "actions": head.num_labels,
        "batch": batch_size,
        "ms": times["ours"],
        "times as fast as eager flat": times["flat"] / times["ours"],
        "times as fast as best flat": min(times["flat"], times["graph"]) / times["ours"],
        "gradient, ms": times["ours learns"],
        "gradient, times as fast as eager flat": times["flat learns"] / times["ours learns"],
    }


class StepClock(tf.TrainerCallback):
    def __init__(self) -> None:
        self.ends: list[float] = []

    def on_step_end(self, *_: Any, **__: Any) -> None:
        wait_for_gpu()
        self.ends.append(time.perf_counter())


def model_row(call: str, num_labels: int, times: dict[str, float]) -> Measurements:
    return {
        "call": call,
        "labels": num_labels,
        "ms": times["ours"],
        "times as fast as flat": times["flat"] / times["ours"],
    }


def trainer_steps(num_labels: int, args: argparse.Namespace) -> Measurements:
    """Time the later half of a run's steps, on 64 texts of 32 tokens each. The default sizes are BERT-base's."""
    config = tf.BertConfig(
        num_hidden_layers=args.layers,
        hidden_size=args.width,
        intermediate_size=4 * args.width,
        num_attention_heads=args.width // 64,
    )
    steps = max(4, args.steps // 5)
    texts = torch.randint(config.vocab_size, (64 * steps, 32)).tolist()
    labels = torch.randint(num_labels, (64 * steps,)).tolist()
    examples = [{"input_ids": ids, "labels": label} for ids, label in zip(texts, labels, strict=True)]
    on_cpu = args.device.type == "cpu"
    settings = {"per_device_train_batch_size": 64, "max_steps": steps, "bf16": not on_cpu, "use_cpu": on_cpu}
    settings |= {"save_strategy": "no", "disable_tqdm": True, "report_to": "none", "logging_nan_inf_filter": False}
    times = {}
    for name in ("ours", "flat"):
        release()
        clock = StepClock()
        with tempfile.TemporaryDirectory() as folder:
            if name == "ours":
                model = mr.MixedRadixForSequenceClassification.from_backbone(
                    tf.BertModel(config), num_labels=num_labels
                )
                own = mr.MixedRadixTrainingArguments(folder, settle_beam=False, placement_warmup_steps=0, **settings)
                trainer = mr.MixedRadixTrainer(model, own, train_dataset=examples)
            else:
                config.num_labels = num_labels
                stock = tf.TrainingArguments(folder, **settings)
                trainer = tf.Trainer(tf.BertForSequenceClassification(config), stock, train_dataset=examples)
            trainer.remove_callback(tf.PrinterCallback)
            trainer.add_callback(clock)
            trainer.train()
        durations = [end - start for start, end in itertools.pairwise(clock.ends[steps // 2 :])]
        times[name] = 1000 * statistics.median(durations)
    return model_row("Trainer step", num_labels, times)


def generation(vocab_size: int, args: argparse.Namespace) -> Measurements:
    """Time greedy tokens from a GPT-2. Generation passes over no token, so it does not need trained weights."""
    sizes = {"n_embd": args.width, "n_layer": args.layers, "n_head": args.width // 64}
    flat = tf.GPT2LMHeadModel(tf.GPT2Config(vocab_size=vocab_size, bos_token_id=0, eos_token_id=0, **sizes))
    flat = flat.to(args.device, torch.bfloat16).eval()
    tokens = torch.randint(vocab_size, (32, 32))
    ours = mr.from_flat(flat, tokens.split(8), agreement=0.9, progress=False)

    def generate(model: tf.PreTrainedModel) -> Tensor:
        lengths = {"min_new_tokens": GENERATED_TOKENS, "max_new_tokens": GENERATED_TOKENS}
        return model.generate(tokens[:1].to(args.device), pad_token_id=0, **lengths)[0, -GENERATED_TOKENS:]

    times = warm_milliseconds({"ours": lambda _: generate(ours), "flat": lambda _: generate(flat)})
    return model_row("generate", vocab_size, times) | {"same tokens, %": percent(generate(ours) == generate(flat))}


def report_table(args: argparse.Namespace, table: str, key: list[str], rows: list[Measurements]) -> None:
    """Report one of the four tables. With `--output`, each gets a file of its own beside that path."""
    args = copy.copy(args)
    if args.output is not None:
        args.output = args.output.with_stem(f"{args.output.stem}-{table}")
    report(args, f"gpu-{table}", key, rows)


def main() -> None:
    arguments = parser(__doc__)
    arguments.set_defaults(device=torch.device("cuda"))
    arguments.add_argument("--labels", type=int, nargs="+", default=[1000, 10_000, 100_000, 1_000_000])
    arguments.add_argument("--hidden", type=int, default=384)
    arguments.add_argument("--steps", type=int, default=200, help="that each head is trained for; 10 at least")
    arguments.add_argument("--grid", type=int, nargs="+", default=[161, 161, 8], help="the larger set of actions")
    arguments.add_argument("--model-labels", type=int, nargs="+", default=[10_000, 100_000], help="of whole models")
    arguments.add_argument("--width", type=int, default=768, help="of whole models")
    arguments.add_argument("--layers", type=int, default=12, help="of whole models")
    args = arguments.parse_args()

    prediction_rows = []
    training_rows = []
    for num_labels in args.labels:
        data = Labels(num_labels, args.hidden, args.device)
        placed = data.placed_head()
        trained = data.train(copy.deepcopy(placed), args.steps)
        for name, dtype in DTYPES.items():
            row = {"labels": num_labels, "dtype": name}
            for batch_size in (1, BATCH_SIZE):
                prediction_rows.append(row | prediction(copy.deepcopy(trained).to(dtype), data, batch_size))
            training_rows.append(row | training(copy.deepcopy(placed).to(dtype), data, args.steps))
    report_table(args, "prediction", ["labels", "dtype", "batch"], prediction_rows)
    report_table(args, "training", ["labels", "dtype"], training_rows)

    spaces = [{"num_labels": 360, "label_order": "circular"}, {"label_shape": args.grid, "label_order": "linear"}]
    action_rows = [actions(args.device, size, **options) for options in spaces for size in (1, BATCH_SIZE)]
    report_table(args, "actions", ["actions", "batch"], action_rows)

    tf.logging.set_verbosity_error()
    model_rows = [measure(count, args) for measure in (trainer_steps, generation) for count in args.model_labels]
    report_table(args, "models", ["call", "labels"], model_rows)


if __name__ == "__main__":
    main()
