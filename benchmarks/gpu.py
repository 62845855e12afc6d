"""The head on a GPU, through its public calls, beside the best flat head: top-5, a training step, and sampling.

The flat head has our rows and is handed our queries ready made, so it is spared the projection. It may use TF32.
Then whole models with random weights: Trainer steps, and `generate`. On a CPU all this runs too, without the graphs.
"""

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
from typing import Any

import torch
import torch.nn.functional as F
import transformers as tf
from torch import Tensor, nn

import hf_mixradix as mr
from hf_mixradix import MixedRadixClassificationHead, RowAdamW, head_learning_rate

from .common import hit_rates, milliseconds, parser, report
from .synthetic import Labels

DTYPES = {"bf16": torch.bfloat16, "fp32": torch.float32}
BATCH_SIZE = 256
INPUTS = 16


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
    gc.collect()  # A head is part of a cycle. Its graphs must be freed before another capture, and not during it.
    torch.cuda.empty_cache()


def in_cuda_graph(call: Callable[..., Any], *examples: Tensor) -> Callable[..., Any]:
    """Return `call` for inputs shaped like `examples`, with all its kernels launched at once."""
    if not examples[0].is_cuda:
        return call
    inputs, graph = [example.clone() for example in examples], torch.cuda.CUDAGraph()
    with tf32():
        call(*inputs)
        release()
        with torch.cuda.graph(graph):
            result = call(*inputs)

    # The graph reads what `call` holds, such as an optimizer's state, so that must not be freed.
    def replay(*given: Tensor, kept: object = call) -> Any:
        for own, new in zip(inputs, given, strict=True):
            own.copy_(new)
        graph.replay()
        return result

    return replay


def warm_milliseconds(calls: dict[str, Callable[[int], object]]) -> dict[str, float]:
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
def prediction(head: MixedRadixClassificationHead, data: Labels) -> dict[str, Any]:
    flat, (features, labels) = flat_copy(head), data.draw(INPUTS * BATCH_SIZE)
    exact = copy.deepcopy(head).float().topk(features.to(head.scorer.dtype), 5, exact=True).labels
    features = features.to(head.scorer.dtype)
    queries, found = head.tree.queries(features), head.topk(features, 5).labels
    row = {"top1": hit_rates(found, labels)["top1"], "exact top1": hit_rates(exact, labels)["top1"]}
    row["agreement"] = hit_rates(found, exact[:, 0])["top1"]
    for size in (1, BATCH_SIZE):
        own, theirs, unlike = features.split(size), queries.split(size), torch.randn_like(features).split(size)
        graph = in_cuda_graph(lambda x: flat(x).topk(5), theirs[0])
        calls = {
            "ours": lambda i, x=own: head.topk(x[i % len(x)], 5),
            "noise": lambda i, x=unlike: head.topk(x[i % len(x)], 5),
            "graph": lambda i, x=theirs, graph=graph: graph(x[i % len(x)]),
        }
        times = warm_milliseconds(calls)
        with tf32():
            times |= warm_milliseconds({"eager": lambda i, x=theirs: flat(x[i % len(x)]).topk(5)})
        best = min(times["eager"], times["graph"])
        row |= {f"ms {size}": times["ours"], f"x eager {size}": times["eager"] / times["ours"]}
        row |= {f"x best {size}": best / times["ours"], f"x best on noise {size}": best / times["noise"]}
    return row


def take_step(loss: Callable[..., Tensor], optimizer: torch.optim.Optimizer, features: Tensor, labels: Tensor) -> None:
    loss(features.detach().requires_grad_(), labels).backward()
    optimizer.step()
    optimizer.zero_grad()


def training(start: MixedRadixClassificationHead, data: Labels, steps: int) -> dict[str, Any]:
    """Train copies of a placed head for the same steps, then time further ones, launched back to back."""
    dtype, rate = start.scorer.dtype, head_learning_rate(start)
    (features, labels), (test, answers) = data.draw(steps, BATCH_SIZE), data.draw(4096)
    features, test = features.to(dtype), test.to(dtype)
    with torch.no_grad():
        queries, test_queries = start.tree.queries(features), start.tree.queries(test)

    def ours() -> tuple[Any, Tensor, Any]:
        head = copy.deepcopy(start).train()
        step = functools.partial(take_step, lambda x, y: head(x, y).loss, RowAdamW(head, lr=rate))
        return step, features, lambda: head.topk(test, 5).labels

    def flat(graphed: bool) -> tuple[Any, Tensor, Any]:
        layer, capturable = flat_copy(start), graphed and features.is_cuda
        optimizer = torch.optim.AdamW(layer.parameters(), rate / 4, weight_decay=0, fused=True, capturable=capturable)
        step: Any = functools.partial(take_step, lambda x, y: F.cross_entropy(layer(x), y), optimizer)
        step = in_cuda_graph(step, queries[0], labels[0]) if graphed else tf32()(step)
        return step, queries, lambda: torch.cat([layer(part).topk(5).indices for part in test_queries.split(256)])

    found = {}
    for name, make in {"ours": ours, "eager": lambda: flat(False), "graph": lambda: flat(True)}.items():
        release()
        before = held_bytes()
        step, inputs, predict = make()

        def ten_steps(counter: int, step: Any = step, inputs: Tensor = inputs) -> None:
            for index in range(10 * counter, 10 * counter + 10):
                step(inputs[index % steps], labels[index % steps])

        for counter in range(steps // 10):
            ten_steps(counter)
        memory = held_bytes() - before or math.nan
        with torch.no_grad():
            top1 = hit_rates(predict(), answers)["top1"]
        found[name] = milliseconds({name: ten_steps}, 0.2, rounds=1)[name] / 10, memory, top1
        del step, predict, ten_steps
    (own, memory, top1), eager, graph = found.values()
    row = {"step ms": own, "x eager": eager[0] / own, "x whole step in a graph": graph[0] / own}
    return row | {"memory share": memory / min(eager[1], graph[1]), "top1": top1, "flat top1": eager[2]}


def actions(device: torch.device, size: int, **options: Any) -> dict[str, Any]:
    """Time what reinforcement learning calls: a sample with its log-probability, and that of an old one's gradient."""
    head = MixedRadixClassificationHead(128, **options).to(device)
    flat, features = nn.Linear(128, head.num_labels, device=device), torch.randn(size, 128, device=device)
    taken = torch.randint(head.num_labels, (size,), device=device)

    @torch.no_grad()
    def act(policy: Callable[[Tensor], Any], features: Tensor) -> Tensor:
        distribution = policy(features)
        return distribution.log_prob(distribution.sample())

    def categorical(features: Tensor) -> Any:
        return torch.distributions.Categorical(logits=flat(features), validate_args=False)

    graph = in_cuda_graph(functools.partial(act, categorical), features)
    calls: dict[str, Callable[[int], object]] = {"graph": lambda _: graph(features)}
    for name, policy in {"ours": head.distribution, "flat": categorical}.items():
        calls[name] = lambda _, policy=policy: act(policy, features)
        calls[f"{name} learns"] = lambda _, policy=policy: policy(features).log_prob(taken).sum().backward()
    times = warm_milliseconds(calls)
    row = {"actions": head.num_labels, "batch": size, "ms": times["ours"], "x eager": times["flat"] / times["ours"]}
    row["x best"] = min(times["flat"], times["graph"]) / times["ours"]
    return row | {"gradient ms": times["ours learns"], "gradient x eager": times["flat learns"] / times["ours learns"]}


class StepClock(tf.TrainerCallback):
    def __init__(self) -> None:
        self.ends: list[float] = []

    def on_step_end(self, *_: Any, **__: Any) -> None:
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        self.ends.append(time.perf_counter())


def trainer_steps(count: int, args: Any) -> dict[str, Any]:
    """Time the later half of a run's steps, on 64 texts of 32 tokens each. The default sizes are BERT-base's."""
    sizes = {"hidden_size": args.width, "intermediate_size": 4 * args.width, "num_attention_heads": args.width // 64}
    config, steps, times = tf.BertConfig(num_hidden_layers=args.layers, **sizes), max(4, args.steps // 5), {}
    texts, labels = torch.randint(config.vocab_size, (64 * steps, 32)), torch.randint(count, (64 * steps,))
    rows = [{"input_ids": ids, "labels": label} for ids, label in zip(texts.tolist(), labels.tolist(), strict=True)]
    on_cpu = args.device.type == "cpu"
    settings = {"per_device_train_batch_size": 64, "max_steps": steps, "bf16": not on_cpu, "use_cpu": on_cpu}
    settings |= {"save_strategy": "no", "disable_tqdm": True, "report_to": "none", "logging_nan_inf_filter": False}
    for name in ("ours", "flat"):
        release()
        with tempfile.TemporaryDirectory() as folder:
            if name == "ours":
                model = mr.MixedRadixForSequenceClassification.from_backbone(tf.BertModel(config), num_labels=count)
                own = mr.MixedRadixTrainingArguments(folder, settle_beam=False, placement_warmup_steps=0, **settings)
                trainer = mr.MixedRadixTrainer(model, own, train_dataset=rows)
            else:
                config.num_labels = count
                stock = tf.TrainingArguments(folder, **settings)
                trainer = tf.Trainer(tf.BertForSequenceClassification(config), stock, train_dataset=rows)
            trainer.remove_callback(tf.PrinterCallback)
            trainer.add_callback(clock := StepClock())
            trainer.train()
        times[name] = 1000 * statistics.median(b - a for a, b in itertools.pairwise(clock.ends[steps // 2 :]))
    return {"call": "Trainer step", "labels": count, "ms": times["ours"], "x": times["flat"] / times["ours"]}


def generation(count: int, args: Any) -> dict[str, Any]:
    """Time 32 greedy tokens from a GPT-2. Generation passes over no token, so it does not need trained weights."""
    sizes = {"n_embd": args.width, "n_layer": args.layers, "n_head": args.width // 64}
    flat = tf.GPT2LMHeadModel(tf.GPT2Config(vocab_size=count, bos_token_id=0, eos_token_id=0, **sizes))
    flat, tokens = flat.to(args.device, torch.bfloat16).eval(), torch.randint(count, (32, 32))
    models = {"ours": mr.from_flat(flat, tokens.split(8), agreement=0.9, progress=False), "flat": flat}
    settings = {"inputs": tokens[:1].to(args.device), "min_new_tokens": 32, "max_new_tokens": 32, "pad_token_id": 0}
    times = warm_milliseconds({name: lambda _, own=own: own.generate(**settings) for name, own in models.items()})
    same = (models["ours"].generate(**settings) == flat.generate(**settings))[0, -32:].float().mean()
    row = {"call": "generate", "labels": count, "ms": times["ours"], "x": times["flat"] / times["ours"]}
    return row | {"same tokens %": 100 * float(same)}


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
    args, predictions, steps = arguments.parse_args(), [], []

    def show(name: str, rows: list[dict[str, Any]]) -> None:
        report(rows, args.output and args.output.with_stem(f"{args.output.stem}-{name}"))

    for count in args.labels:
        data = Labels(count, args.hidden, args.device)
        placed = data.placed_head()
        trained = data.train(copy.deepcopy(placed), args.steps)
        for name, dtype in DTYPES.items():
            row = {"labels": count, "dtype": name}
            predictions.append(row | prediction(copy.deepcopy(trained).to(dtype), data))
            steps.append(row | training(copy.deepcopy(placed).to(dtype), data, args.steps))
    show("prediction", predictions)
    show("training", steps)
    shapes = ({"num_labels": 360, "label_order": "circular"}, {"label_shape": args.grid, "label_order": "linear"})
    show("actions", [actions(args.device, size, **options) for options in shapes for size in (1, BATCH_SIZE)])
    tf.logging.set_verbosity_error()
    show("models", [table(count, args) for table in (trainer_steps, generation) for count in args.model_labels])


if __name__ == "__main__":
    main()
