"""Accuracy against prediction time on frozen features: our head beside PECOS, napkinXC, Faiss and the PyTorch peers.

Each method is shown over its own speed setting, and all are timed in this run, with the same number of threads.
Run `benchmarks.accuracy` first, or this trains the PyTorch heads itself. A peer that is not installed is left out.
"""

import functools
import importlib.util
import json
import subprocess
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from hf_mixradix import export_onnx

from .accuracy import VALIDATION_ROWS, Runs
from .common import hit_rates, milliseconds, onnx_runner, parser, report
from .features import load_features

Method = tuple[str, str, Callable[[Tensor], Any]]
"""A name, a setting, and a function from features to `[n, 5]` labels."""
TEST_ROWS = 8192
BATCHES = (1, 64)
COSTS = (4.0, 16.0, 64.0, 256.0)
"""Regularisation settings of the linear peers, tried on validation."""


def torch_methods(runs: Runs, adaptive: bool) -> Iterator[Method]:
    ours = runs.best("ours")

    def search(beam: int | None, features: Tensor) -> Tensor:
        ours.beam_width = beam
        return ours.topk(features, 5).labels

    yield "ours", f"default (beam {ours.beam_width})", functools.partial(search, None)
    for beam in (5, 8, 64):
        yield "ours", f"beam {beam}", functools.partial(search, beam)
    for name in ("flat", "adaptive")[: 1 + adaptive]:
        head = runs.best(name)
        yield name, "top-5", lambda features, head=head: head.topk(features, 5)[1]
    if adaptive:
        yield "adaptive", "predict: top-1 only", lambda features: head.predict(features)[:, None]


def onnx_methods(runs: Runs) -> Iterator[Method]:
    ours = runs.best("ours")
    export_onnx(ours, path := runs.cache / f"{runs.name}-ours.onnx", {"features": runs.validation[0][:2]})
    run = onnx_runner(path)
    yield "ours in ONNX Runtime", f"default (beam {ours.beam_width})", lambda features: run(features)[1]


def faiss_methods(runs: Runs) -> Iterator[Method]:
    import faiss

    flat = runs.best("flat")
    rows = torch.cat([flat.linear.weight, flat.linear.bias[:, None]], dim=1).detach().numpy()

    def search(index: Any, parameters: Any, features: Tensor) -> Any:
        return index.search(F.pad(flat.state(features), (0, 1), value=1.0).numpy(), 5, params=parameters)[1]

    for name, description in (("IVF", f"IVF{len(rows) // 64},Flat"), ("HNSW", "HNSW32")):
        path = runs.cache / f"{runs.name}-faiss-{name}"
        if not path.exists():
            index = faiss.index_factory(rows.shape[1], description, faiss.METRIC_INNER_PRODUCT)
            index.train(rows)
            index.add(rows)
            faiss.write_index(index, str(path))
        index = faiss.read_index(str(path))
        for effort in (4, 16, 64) if name == "IVF" else (16, 64, 256):
            parameters = (
                faiss.SearchParametersIVF(nprobe=effort)
                if name == "IVF"
                else faiss.SearchParametersHNSW(efSearch=effort)
            )
            yield (
                f"Faiss {name}",
                f"{'nprobe' if name == 'IVF' else 'efSearch'} {effort}",
                functools.partial(search, index, parameters),
            )


def unit(runs: Runs) -> Callable[[Tensor], Any]:
    centre = runs.splits["train"][0].mean(0)
    return lambda features: F.normalize(features - centre).numpy()


def napkin_methods(runs: Runs, costs: list[float]) -> Iterator[Method]:
    from napkinxc.models import PLT

    prepare, (features, labels), tried = unit(runs), runs.splits["train"], []
    for cost in costs:
        path = runs.cache / f"{runs.name}-napkin-{cost}"
        model = PLT(
            str(path), liblinear_c=cost, max_leaves=32, threads=torch.get_num_threads(), load_as="dense", seed=0
        )
        if not (path / "weights.bin").exists():
            model.fit(prepare(features), labels[:, None].tolist())
        predicted = torch.tensor(model.predict(prepare(runs.validation[0][:2048]), top_k=1))
        tried.append((hit_rates(predicted, runs.validation[1][:2048])["top1"], cost, model))
    _, cost, model = max(tried, key=lambda run: run[0])
    yield "napkinXC", f"PLT, C {cost:g}", lambda features: model.predict(prepare(features), top_k=5)


def pecos_rows(runs: Runs, python: str, costs: list[float]) -> list[dict[str, Any]]:
    prepare, path, arrays = unit(runs), runs.cache / f"{runs.name}-pecos.npz", {}
    for split, size in (("train", None), ("validation", VALIDATION_ROWS // 4), ("test", TEST_ROWS)):
        features, labels = (part[:size] for part in runs.splits[split])
        arrays |= {split: prepare(features), f"{split}_labels": labels.numpy()}
    np.savez(path, **arrays)
    command = [
        python,
        str(Path(__file__).with_name("pecos_worker.py")),
        str(path),
        str(torch.get_num_threads()),
        *map(str, costs),
    ]
    return json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout.splitlines()[-1])


@torch.no_grad()
def measure(methods: list[Method], features: Tensor, labels: Tensor) -> list[dict[str, Any]]:
    rows = []
    for name, setting, predict in methods:
        predicted = torch.cat([torch.as_tensor(predict(batch)) for batch in features.split(256)])
        times = {}
        for size in BATCHES:
            parts = features[: len(features) // size * size].split(size)
            times |= milliseconds({f"ms, batch {size}": lambda i, f=predict, x=parts: f(x[i % len(x)])}, 0.4, rounds=1)
        rows.append({"method": name, "setting": setting, **hit_rates(predicted, labels), **times})
    return rows


def plot(rows: list[dict[str, Any]], path: Path) -> None:
    import matplotlib.pyplot as plt

    names, time = list(dict.fromkeys(row["data"] for row in rows)), "ms, batch 64"
    figure, panels = plt.subplots(1, len(names), figsize=(5 * len(names), 3.6), squeeze=False, layout="constrained")
    for panel, name in zip(panels[0], names, strict=True):
        for method in dict.fromkeys(row["method"] for row in rows):
            points = sorted((row[time], row["top1"]) for row in rows if (row["data"], row["method"]) == (name, method))
            panel.plot([x for x, _ in points], [y for _, y in points], "o-", label=method)
        panel.set(title=name, xscale="log", xlabel="milliseconds for a batch of 64", ylabel="top-1 accuracy, %")
    figure.legend(*panel.get_legend_handles_labels(), loc="outside right center")
    figure.savefig(path, dpi=110)


def main() -> None:
    arguments = parser(__doc__, data=True)
    arguments.add_argument("--sets", nargs="+", default=["icd10cm", "geonames"])
    arguments.add_argument("--adaptive-on", nargs="*", default=["icd10cm"], help="sets to tune adaptive softmax on")
    arguments.add_argument("--costs", type=float, nargs="+", default=list(COSTS))
    arguments.add_argument("--pecos-python", help="the Python of an environment with libpecos, numpy<2 and scipy<1.14")
    arguments.add_argument("--plot", type=Path)
    args, rows = arguments.parse_args(), []
    for name in args.sets:
        runs = Runs(name, load_features(name, args.data, args.cache, args.device), args.cache)
        methods = list(torch_methods(runs, name in args.adaptive_on))
        methods += onnx_methods(runs) if importlib.util.find_spec("onnxruntime") else ()
        methods += faiss_methods(runs) if importlib.util.find_spec("faiss") else ()
        methods += napkin_methods(runs, args.costs) if importlib.util.find_spec("napkinxc") else ()
        found = measure(methods, *(part[:TEST_ROWS] for part in runs.splits["test"]))
        found += pecos_rows(runs, args.pecos_python, args.costs) if args.pecos_python else []
        rows += [{"data": name, **row} for row in found]
    report(rows, args.output)
    if args.plot:
        plot(rows, args.plot)


if __name__ == "__main__":
    main()
