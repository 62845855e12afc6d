"""Our search beside Faiss and ScaNN over the same trained rows, and beside its own exported graph.

The peers are handed our queries ready made, and return no probabilities; the last row is what making those queries
takes in NumPy. Each index is tried at rising effort until its top-1 is within 0.3 points of exact scoring. All are
timed in this run, on the same threads.
"""

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import faiss
import numpy as np
import scann
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor

from hf_mixradix import MixedRadixClassificationHead, export_onnx

from .accuracy import TrainedHeads
from .baselines import FEATURE_NORM, PREDICTION_BATCH_SIZE
from .common import TIMED_BATCH_SIZES, cycling, hit_rates, milliseconds, onnx_runner, parser, report
from .results import Measurements
from .search import TEST_EXAMPLES

ALLOWED_LOSS = 0.3
EFFORTS = (4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128, 192, 256, 384, 512)
LABELS_PER_LIST = 64
EXTRA_COLUMNS = 8
"""The bias is one more column, and fast-scan needs an even width."""

Search = Callable[[Tensor], Tensor | NDArray[np.int64]]
"""From `[n, width]` inputs to their `[n, 5]` best labels."""


class Index(NamedTuple):
    name: str
    settings: str
    search_at: Callable[[int], Search]
    """Returns its search at some effort."""


class Method(NamedTuple):
    name: str
    settings: str
    search: Search
    inputs: Tensor


def top_1(search: Search, inputs: Tensor, labels: Tensor) -> float:
    found = [torch.as_tensor(search(batch)) for batch in inputs.split(PREDICTION_BATCH_SIZE)]
    return hit_rates(torch.cat(found), labels)["top-1"]


def padded_rows(head: MixedRadixClassificationHead) -> NDArray[np.float32]:
    rows = head.tree.rows
    with_bias = torch.cat([rows.weight, rows.bias[:, None]], dim=1)
    return F.pad(with_bias, (0, EXTRA_COLUMNS - 1)).numpy()


def padded_queries(head: MixedRadixClassificationHead, features: Tensor) -> Tensor:
    with_one = F.pad(head.tree.queries(features), (0, 1), value=1.0)
    return F.pad(with_one, (0, EXTRA_COLUMNS - 1))


def faiss_search(index: faiss.Index, parameters: str, effort: int) -> Search:
    faiss.ParameterSpace().set_index_parameters(index, parameters.format(effort=effort))
    return lambda queries: index.search(queries.numpy(), 5)[1]


def faiss_indexes(heads: TrainedHeads, rows: NDArray[np.float32]) -> Iterator[Index]:
    num_labels, width = rows.shape
    lists = f"IVF{num_labels // LABELS_PER_LIST}"
    kinds = [
        ("Faiss HNSW", "HNSW32", "efSearch={effort}"),
        ("Faiss IVF", f"{lists},SQ8", "nprobe={effort}"),
        ("Faiss fast-scan", f"{lists},PQ{width // 2}x4fs,RFlat", "nprobe={effort},k_factor_rf=4"),
    ]
    for name, factory_string, parameters in kinds:
        path = heads.cache / f"{heads.name}-faiss-{factory_string}"
        if not path.exists():
            index = faiss.index_factory(width, factory_string, faiss.METRIC_INNER_PRODUCT)
            index.train(rows)
            index.add(rows)
            faiss.write_index(index, str(path))
        yield Index(name, factory_string, partial(faiss_search, faiss.read_index(str(path)), parameters))


def scann_search(index: "scann.scann_ops_pybind.ScannSearcher", effort: int) -> Search:
    threads = torch.get_num_threads()
    index.set_num_threads(threads)

    def search(queries: Tensor) -> NDArray[np.int64]:
        if len(queries) == 1:
            labels, _ = index.search(queries.numpy()[0], leaves_to_search=effort)
            return labels[None]
        per_thread = math.ceil(len(queries) / threads)
        labels, _ = index.search_batched_parallel(queries.numpy(), leaves_to_search=effort, batch_size=per_thread)
        return labels.astype(np.int64)

    return search


def scann_indexes(heads: TrainedHeads, rows: NDArray[np.float32]) -> Iterator[Index]:
    """Yield ScaNN's recommended index for inner products, with leaves of two sizes."""
    for leaves in (int(len(rows) ** 0.5), len(rows) // LABELS_PER_LIST):
        path = heads.cache.resolve() / f"{heads.name}-scann-{leaves}"  # ScaNN cannot reload from a relative path.
        if not path.exists():
            builder = scann.scann_ops_pybind.builder(rows, 5, "dot_product")
            builder.tree(leaves, 16, training_sample_size=len(rows), quantize_centroids=True)
            built = builder.score_ah(2, anisotropic_quantization_threshold=0.2).reorder(20).build()
            path.mkdir()
            built.serialize(str(path))
        index = scann.scann_ops_pybind.load_searcher(str(path))
        yield Index("ScaNN", f"{leaves} leaves", partial(scann_search, index))


def peer_methods(heads: TrainedHeads, head: MixedRadixClassificationHead, test_features: Tensor) -> Iterator[Method]:
    """Yield each index at the least effort that is good enough on validation, or at the most that was tried."""
    rows = padded_rows(head)
    features, labels = heads.validation
    queries = padded_queries(head, features)
    needed = hit_rates(head.topk(features, 5, exact=True).labels, labels)["top-1"] - ALLOWED_LOSS
    for index in (*scann_indexes(heads, rows), *faiss_indexes(heads, rows)):
        for effort in EFFORTS:
            search = index.search_at(effort)
            if top_1(search, queries, labels) >= needed:
                break
        yield Method(index.name, f"{index.settings}, effort {effort}", search, padded_queries(head, test_features))


def numpy_queries(head: MixedRadixClassificationHead) -> Callable[[Tensor], NDArray[np.float32]]:
    centre = head.tree.centre.numpy()
    projection = head.tree.projection.detach().numpy()

    def make(features: Tensor) -> NDArray[np.float32]:
        projected = (features.numpy() - centre) @ projection.T
        lengths = np.sqrt(np.einsum("ij,ij->i", projected, projected))
        return projected * (FEATURE_NORM / lengths)[:, None]

    return make


def timed_rows(row: Measurements, function: Callable[[Tensor], object], inputs: Tensor) -> list[Measurements]:
    return [
        {**row, "batch": size, **milliseconds({"ms": cycling(function, inputs, size)}, 0.5, rounds=1, average=True)}
        for size in TIMED_BATCH_SIZES
    ]


def measure(heads: TrainedHeads) -> list[Measurements]:
    head = heads.best("ours")
    features, labels = (part[:TEST_EXAMPLES].clone() for part in heads.splits["test"])
    onnx_path = heads.cache / f"{heads.name}-ours.onnx"
    export_onnx(head, onnx_path, {"features": features[:2]})
    graph = onnx_runner(onnx_path)
    with torch.no_grad():
        methods = [
            Method("ours", "default", lambda batch: head.topk(batch, 5).labels, features),
            *peer_methods(heads, head, features),
            Method("ours in ONNX Runtime", f"beam {head.beam_width}", lambda batch: graph(batch)[1], features),
        ]

    variants: dict[str, list[list[Measurements]]] = {}
    for method in methods:
        accuracy = top_1(method.search, method.inputs, labels)
        row = {"data": heads.name, "method": method.name, "settings": method.settings, "top-1": accuracy}
        variants.setdefault(method.name, []).append(timed_rows(row, method.search, method.inputs))
    rows = []
    for timings in variants.values():  # Of ScaNN's two, keep the one that is quicker at batch 1.
        rows += min(timings, key=lambda by_batch: by_batch[0]["ms"])
    rows += timed_rows({"data": heads.name, "method": "making the peers' queries"}, numpy_queries(head), features)
    return rows


def main() -> None:
    arguments = parser(__doc__, data=True)
    arguments.add_argument("--sets", nargs="+", default=["icd10cm", "geonames"])
    args = arguments.parse_args()
    rows = []
    for name in args.sets:
        rows += measure(TrainedHeads(name, args))
    report(args, "peers", ["data", "method", "batch"], rows)


if __name__ == "__main__":
    main()
