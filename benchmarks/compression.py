"""What `compress` saves and costs: bytes, test top-1, and time an example, before and after.

`model` takes a saved text model through `compress` on the validation examples. `head` takes a head on frozen features
through several sizes, beside Faiss's OPQ with as many bytes a row. `memory` serves synthetic labels.
"""

import argparse
import copy
import math
import multiprocessing
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

from hf_mixradix import MixedRadixClassificationHead, MixedRadixForSequenceClassification, Predictor, fit_ngrams

from .accuracy import TrainedHeads
from .common import cycling, folder_megabytes, hit_rates, milliseconds, parser, report, state_megabytes
from .features import Example, read_examples, texts_of
from .results import Measurements
from .synthetic import Labels

MAX_EXAMPLES = 20_000
BULK_SIZE = 512
SYNTHETIC_QUERIES = 1024
OPQ_TRAINING_ROWS = 16_384
OPQ_ROUNDS = 10
STRIDE = 7919
"""A prime, by which timed calls move through the texts."""


def at_most(limit: int, length: int) -> slice:
    """Return the slice that takes at most `limit` evenly spaced items of `length`."""
    return slice(None, None, math.ceil(length / limit))


def read_some(folder: Path, split: str) -> list[Example]:
    examples = read_examples(folder, split)
    return examples[at_most(MAX_EXAMPLES, len(examples))]


def true_labels(example: Example) -> list[str]:
    return list(example["labels"]) if "labels" in example else [example["label"]]


def compress_model(source: Path, target: Path, validation: list[Example], max_loss: float) -> float:
    """Save a compressed copy of a model, and return the CPU seconds that compressing took."""
    predictor = Predictor(source)
    label_ids = predictor.model.config.label2id
    start = time.process_time()
    held_out = []
    for example in validation:
        known = [name for name in true_labels(example) if name in label_ids]
        if known:
            labels = known if predictor.multi_label else known[0]
            held_out.append({**predictor.processor(example["text"]), "labels": labels})
    print(repr(predictor.model.compress(held_out, max_loss=max_loss, batch_size=128)))
    seconds = time.process_time() - start
    predictor.model.save_pretrained(target)
    predictor.processor.save_pretrained(target)
    return seconds


def top_1(predictor: Predictor, examples: list[Example]) -> float:
    right = 0
    for example, answer in zip(examples, predictor.predict(texts_of(examples)), strict=True):
        predictions = answer["predictions"]
        if predictions and predictions[0]["label"] in true_labels(example):
            right += 1
    return 100 * right / len(examples)


def predict_one(predictor: Predictor, texts: list[str], counter: int) -> None:
    predictor.predict(texts[counter * STRIDE % len(texts)])


def predict_bulk(predictor: Predictor, texts: list[str], counter: int) -> None:
    start = counter * STRIDE % (len(texts) - BULK_SIZE)
    predictor.predict(texts[start : start + BULK_SIZE])


def whole_model(args: argparse.Namespace) -> Iterator[Measurements]:
    """The sizes are of the whole saved folder, and the times are from text to the best five labels."""
    folders = {"original": args.model, "compressed": args.compressed}
    rows: dict[str, Measurements] = {name: {"data": args.set, "model": name} for name in folders}
    if not (args.compressed / "config.json").exists():
        validation = read_some(args.data / args.set, "validation")
        rows["compressed"]["CPU s to compress"] = compress_model(args.model, args.compressed, validation, args.max_loss)

    test = read_some(args.data / args.set, "test")
    calls = {}
    for name, folder in folders.items():
        predictor = Predictor(folder)
        rows[name] |= {"MB": folder_megabytes(folder), "top-1": top_1(predictor, test)}
        calls[f"{name}, one"] = partial(predict_one, predictor, texts_of(test))
        calls[f"{name}, bulk"] = partial(predict_bulk, predictor, texts_of(test))
    times = milliseconds(calls)
    for name, row in rows.items():
        row["µs for one text"] = 1000 * times[f"{name}, one"]
        row["µs a text, in bulk"] = 1000 * times[f"{name}, bulk"] / BULK_SIZE
        yield row


def opq_rows(rows: Tensor, bytes_per_row: int) -> Tensor:
    """Return `[labels, width]` rows as OPQ reconstructs them. It gets a scale for each row, fitted as ours is."""
    import faiss

    faiss.omp_set_num_threads(torch.get_num_threads())
    directions = F.normalize(rows).numpy()
    padded_width = bytes_per_row * math.ceil(rows.shape[1] / bytes_per_row)
    rotation = faiss.OPQMatrix(rows.shape[1], bytes_per_row, padded_width)
    rotation.niter = OPQ_ROUNDS
    rotation.niter_pq_0 = OPQ_ROUNDS
    rotation.max_train_points = OPQ_TRAINING_ROWS
    index = faiss.IndexPreTransform(rotation, faiss.IndexPQ(padded_width, bytes_per_row, 8))
    index.train(directions[at_most(OPQ_TRAINING_ROWS, len(rows))].copy())
    decoded = torch.from_numpy(index.sa_decode(index.sa_encode(directions)))
    scales = rows.square().sum(1) / (decoded * rows).sum(1)
    return decoded * scales[:, None]


def with_opq_rows(head: MixedRadixClassificationHead, bits: float) -> MixedRadixClassificationHead:
    peer = copy.deepcopy(head)
    bytes_per_row = round(bits * head.plan.width / 8)
    peer.tree.rows.weight.copy_(opq_rows(head.tree.rows.weight.detach(), bytes_per_row))
    return peer


def head_alone(args: argparse.Namespace) -> Iterator[Measurements]:
    """Top-1 is through `topk`; OPQ's rows are searched in the same way, once they are reconstructed."""
    trained = TrainedHeads(args.set, args)
    with torch.enable_grad():
        original = trained.trained(args.head, rate=None)
    features, labels = (part[at_most(MAX_EXAMPLES, len(part))].clone() for part in trained.splits["test"])
    flat_megabytes = 4 * (original.hidden_size + 1) * original.num_labels / 1e6

    heads = {"fp32": original}
    opq_accuracy = {}
    for bits in args.bits:
        size = f"bits={bits:g}"
        heads[size] = copy.deepcopy(original)
        heads[size].compress(bits)
        if args.opq:
            opq_accuracy[size] = hit_rates(with_opq_rows(original, bits).topk(features, 5).labels, labels)["top-1"]
    times = milliseconds({size: cycling(partial(head.topk, k=5), features, 1) for size, head in heads.items()})

    for size, head in heads.items():
        row = {
            "data": args.set,
            "rank": "default" if args.head == "ours" else original.plan.width,
            "size": size,
            "MB": state_megabytes(head),
            "times smaller than flat": flat_megabytes / state_megabytes(head),
            **hit_rates(head.topk(features, 5).labels, labels),
            "µs for one input": 1000 * times[size],
        }
        if size in opq_accuracy:
            row["OPQ's top-1"] = opq_accuracy[size]
        yield row


def process_megabytes(field: str) -> float:
    """Return this process's resident memory, mapped files included: `VmRSS` now, or `VmHWM` at its peak."""
    lines = Path("/proc/self/status").read_text().splitlines()
    kibibytes = next(int(line.split()[1]) for line in lines if line.startswith(field))
    return kibibytes * 1024 / 1e6


@torch.no_grad()
def serve(folder: Path, queries: Path) -> dict[str, float]:
    """Load a model and search with it. Memory is counted from before the loading, so it includes Numba."""
    features, labels = torch.load(queries)
    memory_before = process_megabytes("VmRSS")
    start = time.perf_counter()
    head = MixedRadixForSequenceClassification.from_pretrained(folder).head
    head.topk(features[:1], 5)
    ready = time.perf_counter()
    figures = hit_rates(head.topk(features, 5).labels, labels)
    figures["ms an input, in bulk"] = 1000 * (time.perf_counter() - ready) / len(labels)
    figures["s to the first answer"] = ready - start
    figures |= milliseconds({"ms for one input": cycling(partial(head.topk, k=5), features, 1)}, average=True)
    figures["resident, MB"] = process_megabytes("VmRSS") - memory_before
    figures["peak, MB"] = process_megabytes("VmHWM") - memory_before
    return figures


def save_synthetic_model(args: argparse.Namespace, folder: Path, queries: Path) -> None:
    """Save a placed model, and queries for it. Its backbone has next to no weights, and is not run."""
    data = Labels(args.labels, args.width, args.device)
    backbone, _ = fit_ngrams(["a", "b"], hidden_size=args.width)
    model = MixedRadixForSequenceClassification.from_backbone(backbone, num_labels=args.labels)
    data.place(model.head.to(args.device))
    model.save_pretrained(folder)
    torch.save(data.draw(SYNTHETIC_QUERIES), queries)


def save_compressed(source: Path, target: Path, bits: float) -> None:
    model = MixedRadixForSequenceClassification.from_pretrained(source)
    model.compress(bits=bits)
    model.save_pretrained(target)


def memory(args: argparse.Namespace) -> Iterator[Measurements]:
    """Each model is saved, and served by a new process."""
    original = args.compressed / "fp32"
    queries = args.compressed / "queries.pt"
    if not queries.exists():
        save_synthetic_model(args, original, queries)
    folders = [original]
    for bits in args.bits:
        folders.append(args.compressed / f"bits={bits:g}")
        if not folders[-1].exists():
            save_compressed(original, folders[-1], bits)
    for folder in folders:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            figures = process.submit(serve, folder, queries).result()
        yield {"labels": args.labels, "size": folder.name, "file, MB": folder_megabytes(folder), **figures}


def main() -> None:
    tables = {
        "model": (whole_model, ["data", "model"]),
        "head": (head_alone, ["data", "rank", "size"]),
        "memory": (memory, ["labels", "size"]),
    }
    arguments = parser(__doc__, data=True)
    arguments.add_argument("table", choices=tables)
    arguments.add_argument("--set", default="icd10cm")
    arguments.add_argument("--model", type=Path, help="a folder that `hf-mixradix train` wrote for the set")
    arguments.add_argument("--compressed", type=Path, help="where to keep the compressed models, or to find them")
    arguments.add_argument(
        "--head", default="ours", choices=["ours", "ours-small"], help="the second has a third the rank"
    )
    arguments.add_argument("--max-loss", type=float, default=0.005)
    arguments.add_argument("--bits", type=float, nargs="+", default=[1, 2, 4])
    arguments.add_argument("--opq", action="store_true", help="needs faiss-cpu")
    arguments.add_argument("--labels", type=int, default=1_000_000)
    arguments.add_argument("--width", type=int, default=64)
    args = arguments.parse_args()
    measure, key = tables[args.table]
    with tempfile.TemporaryDirectory() as scratch, torch.no_grad():
        if args.compressed is None:
            args.compressed = Path(scratch)
        report(args, f"compression-{args.table}", key, list(measure(args)))


if __name__ == "__main__":
    main()
