"""What `compress` saves and costs: bytes, test top-1, and time a row, before and after.

`model` takes a saved text model through `compress` on the validation rows. `head` takes a head on frozen features
through several sizes, beside Faiss's OPQ with as many bytes a row. `memory` serves synthetic labels.
"""

import copy
import gzip
import json
import math
import multiprocessing
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from hf_mixradix import MixedRadixForSequenceClassification as Model
from hf_mixradix import Predictor, fit_ngrams

from .accuracy import Runs
from .common import hit_rates, milliseconds, parser, report
from .features import load_features
from .synthetic import Labels

TEST_ROWS = 20_000
BULK = 512
QUERIES = 1024
OPQ_SAMPLE, OPQ_ROUNDS = 16_384, 10
Rows = Iterator[dict[str, Any]]


def read(path: Path) -> list[dict[str, Any]]:
    with gzip.open(path, "rt") as lines:
        rows = list(map(json.loads, lines))
    return rows[:: -(-len(rows) // TEST_ROWS)]


def tensor_bytes(module: torch.nn.Module) -> int:
    return sum(tensor.nbytes for tensor in module.state_dict().values())


def folder_bytes(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.iterdir() if path.is_file())


def right_labels(row: dict[str, Any]) -> list[str]:
    return list(row["labels"]) if "labels" in row else [row["label"]]


def whole_model(args: Any) -> Rows:
    """The sizes are of the whole saved folder, and the times are from text to the best five labels."""
    validation, test = (read(args.data / args.set / f"{split}.jsonl.gz") for split in ("validation", "test"))
    folders = {"original": args.model, "compressed": args.compressed or Path(tempfile.mkdtemp())}
    if not (folders["compressed"] / "config.json").exists():
        own = Predictor(args.model)
        ids, start = own.model.config.label2id, time.process_time()
        known = ((row["text"], [name for name in right_labels(row) if name in ids]) for row in validation)
        rows = [{**own.processor(text), "labels": mine if own.multi_label else mine[0]} for text, mine in known if mine]
        said = own.model.compress(rows, max_loss=args.max_loss, batch_size=128)
        print(repr(said), f"in {time.process_time() - start:.0f} CPU seconds")
        own.model.save_pretrained(folders["compressed"])
        own.processor.save_pretrained(folders["compressed"])
    predictors, texts = {name: Predictor(folder) for name, folder in folders.items()}, [row["text"] for row in test]
    answers = {name: own.predict(texts) for name, own in predictors.items()}
    calls = {}
    for name, own in predictors.items():
        calls[f"{name} alone"] = lambda i, own=own: own.predict(texts[i * 7919 % len(texts)])
        calls[f"{name} bulk"] = lambda i, own=own: own.predict(texts[i * 7919 % (len(texts) - BULK) :][:BULK])
    times = milliseconds(calls)
    for name, folder in folders.items():
        pairs = zip(test, answers[name], strict=True)
        right = sum(one["label"] in right_labels(row) for row, found in pairs for one in found["predictions"][:1])
        yield {
            "model": name,
            "MB": folder_bytes(folder) / 1e6,
            "top1": 100 * right / len(test),
            "us alone": 1000 * times[f"{name} alone"],
            "us in bulk": 1000 * times[f"{name} bulk"] / BULK,
        }


def opq_rows(rows: Tensor, size: int) -> Tensor:
    """Return what is left of rows in OPQ with `size` bytes each. It gets a scale for each row, fitted as ours is."""
    import faiss

    faiss.omp_set_num_threads(torch.get_num_threads())
    directions, width = F.normalize(rows).numpy(), size * math.ceil(rows.shape[1] / size)
    rotation = faiss.OPQMatrix(rows.shape[1], size, width)
    rotation.niter, rotation.niter_pq_0, rotation.max_train_points = OPQ_ROUNDS, OPQ_ROUNDS, OPQ_SAMPLE
    index = faiss.IndexPreTransform(rotation, faiss.IndexPQ(width, size, 8))
    index.train(directions[:: -(-len(rows) // OPQ_SAMPLE)].copy())
    decoded = torch.from_numpy(index.sa_decode(index.sa_encode(directions)))
    return decoded * (rows.square().sum(1) / (decoded * rows).sum(1))[:, None]


def head_alone(args: Any) -> Rows:
    """Top-1 is through `topk`; OPQ's rows are searched in the same way, once they are written out again."""
    runs = Runs(args.set, load_features(args.set, args.data, args.cache, args.device), args.cache)
    with torch.enable_grad():
        head = runs.head(args.head, None)
    features, labels = (part[:: -(-len(part) // TEST_ROWS)].clone() for part in runs.splits["test"])
    heads, flat = {"fp32": head}, 4 * (head.hidden_size + 1) * head.num_labels
    for bits in args.bits:
        heads[f"bits={bits:g}"] = small = copy.deepcopy(head)
        small.compress(bits)
        if args.opq:
            heads[f"OPQ, as bits={bits:g}"] = peer = copy.deepcopy(head)
            peer.tree.rows.weight.copy_(opq_rows(head.tree.rows.weight.detach(), round(bits * head.plan.width / 8)))
    top = {name: hit_rates(own.topk(features, 5).labels, labels) for name, own in heads.items()}
    ours = {name: own for name, own in heads.items() if not name.startswith("OPQ")}
    times = milliseconds(
        {name: lambda i, own=own: own.topk(features[i % len(labels), None], 5) for name, own in ours.items()}
    )
    for name, own in heads.items():
        size = {"MB": tensor_bytes(own) / 1e6, "flat over it": flat / tensor_bytes(own)} if name in ours else {}
        yield {"head": name, **top[name], **size, **({"us alone": 1000 * times[name]} if name in ours else {})}


def resident(field: str = "VmRSS") -> float:
    """Return the megabytes that this process has in memory, mapped files included; with `VmHWM`, the most so far."""
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(field)) * 1024 / 1e6


@torch.no_grad()
def serve(folder: Path, queries: Path) -> dict[str, float]:
    """Load a model and search with it. Memory is counted from before the loading, so it includes Numba."""
    features, labels = torch.load(queries)
    before, start = resident(), time.perf_counter()
    head = Model.from_pretrained(folder).head
    head.topk(features[:1], 5)
    ready = time.perf_counter()
    top = hit_rates(head.topk(features, 5).labels, labels)
    times = {"s to the first answer": ready - start, "ms in bulk": 1000 * (time.perf_counter() - ready) / len(labels)}
    times |= milliseconds({"ms alone": lambda i: head.topk(features[i % len(labels), None], 5)}, average=True)
    return {**top, **times, "resident MB": resident() - before, "peak MB": resident("VmHWM") - before}


def memory(args: Any) -> Rows:
    """Each model is saved, and served by a new process. Its backbone has next to no weights, and is not run."""
    root = args.compressed or Path(tempfile.mkdtemp())
    if not (queries := root / "queries.pt").exists():
        world = Labels(args.labels, args.width, args.device)
        model = Model.from_backbone(fit_ngrams(["a", "b"], hidden_size=args.width)[0], num_labels=args.labels)
        model.head.scorer = world.placed_head().scorer
        model.save_pretrained(root / "fp32")
        torch.save(world.draw(QUERIES), queries)
        del world, model
    for name, bits in {"fp32": None, **{f"bits={bits:g}": bits for bits in args.bits}}.items():
        if not (folder := root / name).exists():
            (model := Model.from_pretrained(root / "fp32")).compress(bits=bits)
            model.save_pretrained(folder)
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            yield {"head": name, "MB": folder_bytes(folder) / 1e6, **process.submit(serve, folder, queries).result()}


def main() -> None:
    tables = {"model": whole_model, "head": head_alone, "memory": memory}
    options = parser(__doc__, data=True)
    options.add_argument("table", choices=tables)
    options.add_argument("--set", default="icd10cm")
    options.add_argument("--model", type=Path, help="a folder that `hf-mixradix train` wrote for the set")
    options.add_argument("--compressed", type=Path, help="where to keep the compressed models, or to find them")
    options.add_argument(
        "--head", default="ours", choices=["ours", "ours-small"], help="the second has a third the rank"
    )
    options.add_argument("--max-loss", type=float, default=0.005)
    options.add_argument("--bits", type=float, nargs="+", default=[1, 2, 4])
    options.add_argument("--opq", action="store_true", help="needs faiss-cpu")
    options.add_argument("--labels", type=int, default=1_000_000)
    options.add_argument("--width", type=int, default=64)
    args = options.parse_args()
    with torch.no_grad():
        report(list(tables[args.table](args)), args.output)


if __name__ == "__main__":
    main()
