"""The head on a GPU, through its public calls, beside the best flat head: top-5, a training step, and sampling.

The flat head has our rows and is handed our queries ready made, so it is spared the projection. It may use TF32.
"""

import contextlib
import copy
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from hf_mixradix import MixedRadixClassificationHead, RowAdamW, head_learning_rate

from .common import hit_rates, milliseconds, parser, report
from .synthetic import Labels

GPU = torch.device("cuda")
DTYPES = {"bf16": torch.bfloat16, "fp32": torch.float32}
BATCH_SIZE = 256
INPUTS = 16
STEPS = 200


@contextlib.contextmanager
def tf32() -> Iterator[None]:
    torch.set_float32_matmul_precision("high")
    yield
    torch.set_float32_matmul_precision("highest")


def in_cuda_graph(call: Callable[..., Any], *examples: Tensor) -> Callable[..., Any]:
    """Return `call` for inputs shaped like `examples`, with all its kernels launched at once."""
    inputs, graph, stream = [example.clone() for example in examples], torch.cuda.CUDAGraph(), torch.cuda.Stream()
    torch.cuda.synchronize()
    with tf32(), torch.cuda.stream(stream):
        call(*inputs)
        with torch.cuda.graph(graph, stream=stream):
            result = call(*inputs)

    def replay(*given: Tensor) -> Any:
        for own, new in zip(inputs, given, strict=True):
            own.copy_(new)
        graph.replay()
        return result

    return replay


def flat_copy(head: MixedRadixClassificationHead) -> nn.Linear:
    flat = nn.Linear(head.plan.width, head.num_labels, device=GPU, dtype=head.scorer.dtype)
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
            "eager": lambda i, x=theirs: flat(x[i % len(x)]).topk(5),
            "graph": lambda i, x=theirs, graph=graph: graph(x[i % len(x)]),
        }
        times = milliseconds(calls, 0.15)
        best = min(times["eager"], times["graph"])
        row |= {f"ms {size}": times["ours"], f"x eager {size}": times["eager"] / times["ours"]}
        row |= {f"x best {size}": best / times["ours"], f"x best on noise {size}": best / times["noise"]}
    return row


def take_step(loss: Callable[..., Tensor], optimizer: torch.optim.Optimizer, features: Tensor, labels: Tensor) -> None:
    loss(features.detach().requires_grad_(), labels).backward()
    optimizer.step()
    optimizer.zero_grad()


def training(start: MixedRadixClassificationHead, data: Labels) -> dict[str, Any]:
    """Train copies of a placed head for the same steps, then time further ones, launched back to back."""
    dtype, rate = start.scorer.dtype, head_learning_rate(start)
    (features, labels), (test, answers) = data.draw(STEPS, BATCH_SIZE), data.draw(4096)
    features, test = features.to(dtype), test.to(dtype)
    with torch.no_grad():
        queries, test_queries = start.tree.queries(features), start.tree.queries(test)

    def ours() -> tuple[Any, Tensor, Any]:
        head = copy.deepcopy(start).train()
        step = functools.partial(take_step, lambda x, y: head(x, y).loss, RowAdamW(head, lr=rate))
        return step, features, lambda: head.topk(test, 5).labels

    def flat(graphed: bool) -> tuple[Any, Tensor, Any]:
        layer = flat_copy(start)
        optimizer = torch.optim.AdamW(layer.parameters(), rate / 4, weight_decay=0, fused=True, capturable=graphed)
        step: Any = functools.partial(take_step, lambda x, y: F.cross_entropy(layer(x), y), optimizer)
        step = in_cuda_graph(step, queries[0], labels[0]) if graphed else tf32()(step)
        return step, queries, lambda: torch.cat([layer(part).topk(5).indices for part in test_queries.split(256)])

    found = {}
    for name, make in {"ours": ours, "eager": lambda: flat(False), "graph": lambda: flat(True)}.items():
        torch.cuda.empty_cache()
        before = torch.cuda.memory_reserved()
        step, inputs, predict = make()

        def ten_steps(counter: int, step: Any = step, inputs: Tensor = inputs) -> None:
            for index in range(10 * counter % STEPS, 10 * counter % STEPS + 10):
                step(inputs[index], labels[index])

        for counter in range(STEPS // 10):
            ten_steps(counter)
        megabytes = (torch.cuda.memory_reserved() - before) / 1e6
        with torch.no_grad():
            top1 = hit_rates(predict(), answers)["top1"]
        found[name] = milliseconds({name: ten_steps}, 0.2, rounds=1)[name] / 10, megabytes, top1
        del step, predict, ten_steps
    (time, memory, top1), eager, graph = found.values()
    row = {"step ms": time, "x eager": eager[0] / time, "x whole step in a graph": graph[0] / time}
    return row | {"memory share": memory / min(eager[1], graph[1]), "top1": top1, "flat top1": eager[2]}


def actions(size: int, **options: Any) -> dict[str, Any]:
    """Time what reinforcement learning calls at each step: a sample, and its log-probability."""
    head = MixedRadixClassificationHead(128, **options).to(GPU)
    flat, features = nn.Linear(128, head.num_labels, device=GPU), torch.randn(size, 128, device=GPU)

    @torch.no_grad()
    def act(policy: Any) -> Tensor:
        return policy.log_prob(policy.sample())

    calls = {
        "ours": lambda _: act(head.distribution(features)),
        "flat": lambda _: act(torch.distributions.Categorical(logits=flat(features), validate_args=False)),
    }
    times = milliseconds(calls, 0.15)
    return {
        "actions": head.num_labels,
        "batch": size,
        "ms": times["ours"],
        "x eager flat": times["flat"] / times["ours"],
    }


def main() -> None:
    arguments = parser(__doc__)
    arguments.add_argument("--labels", type=int, nargs="+", default=[1000, 10_000, 100_000, 1_000_000])
    arguments.add_argument("--hidden", type=int, default=384)
    args, tables = arguments.parse_args(), ([], [])
    for count in args.labels:
        data = Labels(count, args.hidden, GPU)
        placed = data.placed_head()
        trained = data.train(copy.deepcopy(placed), STEPS)
        for name, dtype in DTYPES.items():
            for rows, table, head in zip(tables, (prediction, training), (trained, placed), strict=True):
                rows.append({"labels": count, "dtype": name, **table(copy.deepcopy(head).to(dtype), data)})
    shapes = ({"num_labels": 360, "label_order": "circular"}, {"label_shape": (161, 161, 8)})
    sampling = [actions(size, **options) for options in shapes for size in (1, BATCH_SIZE)]
    for name, rows in zip(("prediction", "training", "actions"), (*tables, sampling), strict=True):
        report(rows, args.output and args.output.with_stem(f"{args.output.stem}-{name}"))


if __name__ == "__main__":
    main()
