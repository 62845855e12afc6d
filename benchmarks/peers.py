"""Our search beside Faiss and ScaNN over the same trained rows, and beside its own exported graph.

The peers are handed our queries ready made, and return no probabilities; the last row is what making those queries
takes in NumPy. Each index is tried at rising effort until its top-1 is within 0.3 points of exact scoring. All are
timed in this run, on the same threads.
"""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import faiss
import numpy as np
import scann
import torch
import torch.nn.functional as F
from torch import Tensor

from hf_mixradix import export_onnx

from .accuracy import Runs
from .common import hit_rates, milliseconds, onnx_runner, parser, report
from .features import load_features
from .search import TEST_ROWS

Predict = Callable[[Tensor], Any]
ALLOWED_LOSS = 0.3
EFFORTS = (4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128, 192, 256, 384, 512)
PADDING = 8
"""The bias is one more column, and fast-scan needs an even width."""


def labels_of(predict: Predict, inputs: Tensor) -> Tensor:
    return torch.cat([torch.as_tensor(predict(batch)) for batch in inputs.split(256)])


def faiss_indexes(runs: Runs, rows: Any) -> Iterator[tuple[str, Callable[[int], Predict]]]:
    """Yield each index's name, and a function that returns its search at some effort."""
    lists = f"IVF{len(rows) // 64}"
    kinds = {"HNSW": "HNSW32", "IVF": f"{lists},SQ8", "fast-scan": f"{lists},PQ{rows.shape[1] // 2}x4fs,RFlat"}
    for name, description in kinds.items():
        path = runs.cache / f"{runs.name}-faiss-{description}"
        if not path.exists():
            index = faiss.index_factory(rows.shape[1], description, faiss.METRIC_INNER_PRODUCT)
            index.train(rows)
            index.add(rows)
            faiss.write_index(index, str(path))

        def at(effort: int, name: str = name, index: Any = faiss.read_index(str(path))) -> Predict:  # noqa: B008
            setting = f"{'efSearch' if name == 'HNSW' else 'nprobe'}={effort}"
            faiss.ParameterSpace().set_index_parameters(index, setting + ",k_factor_rf=4" * (name == "fast-scan"))
            return lambda x: index.search(x.numpy(), 5)[1]

        yield f"Faiss {name}", at


def scann_indexes(runs: Runs, rows: Any) -> Iterator[tuple[str, Callable[[int], Predict]]]:
    """Yield ScaNN's recommended index for products, with leaves of two sizes."""
    for leaves in (int(len(rows) ** 0.5), len(rows) // 64):
        path = runs.cache / f"{runs.name}-scann-{leaves}"
        if not path.exists():
            builder = scann.scann_ops_pybind.builder(rows, 5, "dot_product")
            builder.tree(leaves, 16, training_sample_size=len(rows), quantize_centroids=True)
            built = builder.score_ah(2, anisotropic_quantization_threshold=0.2).reorder(20).build()
            path.mkdir()
            built.serialize(str(path))
        index = scann.scann_ops_pybind.load_searcher(str(path))
        index.set_num_threads(threads := torch.get_num_threads())

        def search(effort: int, x: Tensor, index: Any = index, threads: int = threads) -> Any:
            if len(x) == 1:
                return index.search(x.numpy()[0], leaves_to_search=effort)[0][None]
            found = index.search_batched_parallel(x.numpy(), leaves_to_search=effort, batch_size=-(-len(x) // threads))
            return found[0].astype(np.int64)

        yield f"ScaNN, {leaves} leaves", lambda effort, search=search: functools.partial(search, effort)


def peer_searches(runs: Runs, head: Any, queries: Callable[[Tensor], Tensor]) -> Iterator[tuple[str, Predict]]:
    """Yield each index at the least effort that is good enough on validation, or at the most that was tried."""
    rows = F.pad(torch.cat([head.tree.rows.weight, head.tree.rows.bias[:, None]], dim=1), (0, PADDING - 1)).numpy()
    features, labels = runs.validation
    needed = hit_rates(head.topk(features, 5, exact=True).labels, labels)["top1"] - ALLOWED_LOSS
    for name, at in (*faiss_indexes(runs, rows), *scann_indexes(runs, rows)):
        for effort in EFFORTS:
            if hit_rates(labels_of(predict := at(effort), queries(features)), labels)["top1"] >= needed:
                break
        yield f"{name}, effort {effort}", predict


def measure(runs: Runs) -> Iterator[dict[str, Any]]:
    head, (features, labels) = runs.best("ours"), (part[:TEST_ROWS].clone() for part in runs.splits["test"])
    export_onnx(head, path := runs.cache / f"{runs.name}-ours.onnx", {"features": features[:2]})
    graph = onnx_runner(path)

    def queries(inputs: Tensor) -> Tensor:
        return F.pad(F.pad(head.tree.queries(inputs), (0, 1), value=1.0), (0, PADDING - 1))

    with torch.no_grad():
        methods = {
            "ours": (lambda x: head.topk(x, 5).labels, features),
            f"ours in ONNX Runtime, beam {head.beam_width}": (lambda x: graph(x)[1], features),
            **{name: (predict, queries(features)) for name, predict in peer_searches(runs, head, queries)},
        }
    centre, projection = head.tree.centre.numpy(), head.tree.projection.detach().numpy()

    def in_numpy(x: Tensor) -> Any:
        projected = (x.numpy() - centre) @ projection.T
        return projected * (20 / np.sqrt(np.einsum("ij,ij->i", projected, projected)))[:, None]

    rows = {name: hit_rates(labels_of(*method), labels) for name, method in methods.items()}
    for name, (predict, inputs) in (methods | {"making the queries": (in_numpy, features)}).items():
        row = {"data": runs.name, "method": name, **rows.get(name, {})}
        for size in (1, 64):
            call = functools.partial(lambda f, parts, i: f(parts[i % len(parts)]), predict, inputs.split(size))
            row |= milliseconds({f"ms, batch {size}": call}, 0.5, rounds=1, average=True)
        yield row


def main() -> None:
    arguments = parser(__doc__, data=True)
    arguments.add_argument("--sets", nargs="+", default=["icd10cm", "geonames"])
    args = arguments.parse_args()
    runs = (Runs(name, load_features(name, args.data, args.cache, args.device), args.cache) for name in args.sets)
    report([row for each in runs for row in measure(each)], args.output)


if __name__ == "__main__":
    main()
