"""What int8, the cascade and `compress` do to a default model's time and accuracy, beside ONNX Runtime's own int8.

It takes a model that `hf-mixradix train` made. The stock model has the same tuned backbone, with the head's rows for it
as a flat layer. ONNX Runtime quantizes it, and it gets the same batches as our layers do.
"""

import copy
import functools
import tempfile
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from hf_mixradix import Predictor
from hf_mixradix.backbones.int8 import runs_of_one_length
from hf_mixradix.backbones.int8_graph import InferenceSession, SessionOptions
from hf_mixradix.tasks.base import MixedRadixModel

from .common import folder_megabytes, milliseconds, parser, report
from .features import labels_of, read_examples, texts_of
from .results import Measurements
from .text import hit_rate
from .text_worker import BULK
from .update import command_seconds

PRECISION = 0.8

Predict = Callable[[list[str]], list[list[str]]]


class FlatModel(nn.Module):
    """A hybrid model's backbone, and a score for every label from that alone."""

    def __init__(self, model: MixedRadixModel) -> None:
        super().__init__()
        self.model = model

    def forward(self, input_ids: Tensor) -> Tensor:
        features = self.model.ngrams.backbone_part(self.model.backbone(input_ids).last_hidden_state.mean(1))
        tree = self.model.head.tree
        width = features.shape[1]
        queries = tree.queries(nn.functional.pad(features, (0, tree.plan.hidden_size - width)))
        return nn.functional.linear(queries, tree.rows.weight, tree.rows.bias).topk(5).indices


def stock_in_int8(predictor: Predictor, folder: Path) -> Predict:
    from onnxruntime.quantization import quantize_dynamic
    from onnxruntime.transformers.optimizer import optimize_model

    model = predictor.model
    flat = FlatModel(copy.deepcopy(model)).eval()
    flat.model.backbone.set_attn_implementation("eager")
    shapes = ({0: torch.export.Dim.AUTO, 1: torch.export.Dim.AUTO},)
    torch.onnx.export(flat, (torch.ones(2, 8, dtype=torch.long),), dynamic_shapes=shapes).save(folder / "stock.onnx")
    optimize_model(str(folder / "stock.onnx"), opt_level=1, only_onnxruntime=True).save_model_to_file(
        str(folder / "fused.onnx")
    )
    quantize_dynamic(folder / "fused.onnx", folder / "int8.onnx", ["MatMul"], per_channel=True)
    options = SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    session = InferenceSession(folder / "int8.onnx", options, disabled_optimizers=["SkipLayerNormFusion"])
    names = model.config.label_names

    def predict(texts: list[str]) -> list[list[str]]:
        ids = predictor.processor(texts, truncation=True)["input_ids"]
        answers: list[list[str]] = [[] for _ in texts]
        for run in runs_of_one_length(np.array(list(map(len, ids)))):
            batch = run.tolist()
            (top,) = session.run(None, {"input_ids": np.array([ids[index] for index in batch])})
            for index, labels in zip(batch, top.tolist(), strict=True):
                answers[index] = [names[label] for label in labels]
        return answers

    return predict


def without_cascade(model: MixedRadixModel) -> MixedRadixModel:
    whole = copy.deepcopy(model)
    whole.record_fitted(replace(whole.fitted, calibration=replace(whole.calibration, cascade_margin=None)))
    return whole


def best_labels(predictor: Predictor, texts: list[str], precision: float | None = None) -> list[list[str]]:
    return [[one["label"] for one in each["predictions"]] for each in predictor.predict(texts, precision=precision)]


def microseconds(systems: dict[str, Predict], texts: list[str], count: int) -> dict[str, float]:
    calls = [texts[start : start + count] for start in range(0, len(texts) - count + 1, count)]

    def call(predict: Predict, counter: int) -> None:
        predict(calls[counter % len(calls)])

    timed = {name: functools.partial(call, predict) for name, predict in systems.items()}
    return {name: 1000 * time / count for name, time in milliseconds(timed, seconds=3, average=True).items()}


def main() -> None:
    arguments = parser(__doc__, data=True)
    arguments.add_argument("--set", default="onet")
    arguments.add_argument("--model", type=Path, required=True, help="the folder of a default model of that set")
    arguments.add_argument(
        "--compressed", type=Path, required=True, help="its compressed form, which is made if absent"
    )
    args = arguments.parse_args()
    test = read_examples(args.data / args.set, "test")
    texts = texts_of(test)
    truth = [[label] for label in labels_of(test)]
    if not args.compressed.exists():
        validation = args.data / args.set / "validation.jsonl.gz"
        command_seconds("compress", args.model, "--validation-file", validation, "--output-dir", args.compressed)

    default = Predictor(args.model)
    whole = without_cascade(default.model)
    with tempfile.TemporaryDirectory() as scratch, torch.no_grad():
        stock = stock_in_int8(default, Path(scratch))
    systems: dict[str, Predict] = {
        "fp32, no cascade": functools.partial(best_labels, Predictor(whole, int8=False)),
        "int8, no cascade": functools.partial(best_labels, Predictor(whole)),
        "default": functools.partial(best_labels, default),
        f"default, deciding at {PRECISION}": functools.partial(best_labels, default, precision=PRECISION),
        "default, compressed": functools.partial(best_labels, Predictor(args.compressed)),
        "stock, ONNX Runtime's int8": stock,
    }
    sizes = {"default": folder_megabytes(args.model), "default, compressed": folder_megabytes(args.compressed)}
    bulk = microseconds(systems, texts, BULK)
    alone = microseconds(systems, texts, 1)

    rows: list[Measurements] = []
    for name, predict in systems.items():
        answers = predict(texts)
        row: Measurements = {"data": args.set, "system": name}
        row |= {"top-1": hit_rate(answers, truth, 1), "top-5": hit_rate(answers, truth, 5)}
        row |= {"µs a text, in bulk": bulk[name], "times as fast in bulk": bulk["fp32, no cascade"] / bulk[name]}
        row |= {"µs for one text": alone[name], "times as fast for one": alone["fp32, no cascade"] / alone[name]}
        if name in sizes:
            row["MB"] = sizes[name]
        if "deciding" in name:
            rounded = default.predict(texts, precision=PRECISION)
            exact = Predictor(default.model, int8=False).predict(texts, precision=PRECISION)
            pairs = zip(rounded, exact, strict=True)
            row["decisions unlike fp32's"] = sum(one["decision"] != other["decision"] for one, other in pairs)
        rows.append(row)
    report(args, "default_speed", ["data", "system"], rows)


if __name__ == "__main__":
    main()
