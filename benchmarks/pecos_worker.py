"""Trains and times PECOS XR-Linear for `benchmarks.peers`, in an environment of its own."""

import json
import statistics
import sys
import time
from pathlib import Path
from typing import Any

import numpy as np
import scipy.sparse
from pecos.utils.smat_util import sorted_csr
from pecos.xmc import Indexer, LabelEmbeddingFactory
from pecos.xmc.xlinear.model import XLinearModel


def trained(data: Any, folder: Path, cost: float, threads: int) -> Any:
    if not folder.exists():
        features, ids = data["train"], data["train_labels"]
        labels = scipy.sparse.csr_matrix((np.ones(len(ids), np.float32), (np.arange(len(ids)), ids)))
        tree = Indexer.gen(LabelEmbeddingFactory.create(labels, features, method="pifa"), threads=threads)
        XLinearModel.train(features, labels, tree, Cp=cost, Cn=cost, threshold=0.0, threads=threads).save(str(folder))
    return XLinearModel.load(str(folder), is_predict_only=True)


def main(path: Path, threads: int, costs: list[float]) -> None:
    data, tried, rows = dict(np.load(path)), [], []

    def hits(model: Any, split: str, beam: int) -> Any:
        found = sorted_csr(model.predict(data[split], beam_size=beam, only_topk=5, threads=threads))
        return found.indices.reshape(-1, 5) == data[f"{split}_labels"][:, None]

    for cost in costs:
        model = trained(data, path.with_name(f"{path.stem}-{cost}"), cost, threads)
        tried.append((hits(model, "validation", 4)[:, 0].mean(), cost, model))
    _, cost, model = max(tried, key=lambda run: run[0])
    for beam in (1, 4, 10):
        found = hits(model, "test", beam)
        row = {"method": "PECOS", "setting": f"beam {beam}, C {cost:g}"}
        row |= {"top1": 100 * found[:, 0].mean(), "top5": 100 * found.any(1).mean()}
        for size in (1, 64):
            times = []
            for start in range(0, 30 * size, size):
                began = time.perf_counter()
                model.predict(data["test"][start : start + size], beam_size=beam, only_topk=5, threads=threads)
                times.append(time.perf_counter() - began)
            row[f"ms, batch {size}"] = 1000 * statistics.median(times)
        rows.append(row)
    print(json.dumps(rows))


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]), list(map(float, sys.argv[3:])))
