"""all-MiniLM-L6-v2 with a stock flat head and with ours, through each interface that users call."""

import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers as tf

import hf_mixradix as mr

from .accuracy import Runs
from .common import MINILM, milliseconds, onnx_runner, parser, report
from .features import load_features, read_rows

BATCH_SIZE = 64


def interfaces(
    model: Any, tokenizer: Any, inputs: list[str], labels: list[int], folder: str, device: torch.device
) -> dict[str, Callable[[int], Any]]:
    ours = isinstance(model, mr.MixedRadixForSequenceClassification)
    rows = [{**tokenizer(text), "labels": label} for text, label in zip(inputs, labels, strict=True)]
    batches = {size: tokenizer(inputs[:size], padding=True, return_tensors="pt").to(device) for size in (1, BATCH_SIZE)}
    sizes = {"per_device_train_batch_size": BATCH_SIZE, "per_device_eval_batch_size": BATCH_SIZE, "num_train_epochs": 1}
    quiet = {"save_strategy": "no", "disable_tqdm": True, "report_to": "none", "use_cpu": device.type == "cpu"}
    args = mr.MixedRadixTrainingArguments(folder, settle_beam=False, **sizes, **quiet)
    # The stock Trainer reports accuracy only if it is told how.
    metrics = {
        "preprocess_logits_for_metrics": lambda logits, _: logits.topk(5).indices,
        "compute_metrics": lambda found: {"accuracy": (found.predictions[:, 0] == found.label_ids).mean()},
    }
    trainer = (mr.MixedRadixTrainer if ours else tf.Trainer)(
        model, args, None, rows, rows, tokenizer, **({} if ours else metrics)
    )
    trainer.remove_callback(tf.PrinterCallback)
    pipeline = (mr.pipeline if ours else tf.pipeline)("text-classification", model, tokenizer=tokenizer, device=device)

    @torch.no_grad()
    def forward(size: int) -> Any:
        return model(**batches[size], top_k=5) if ours else model(**batches[size]).logits.topk(5)

    return {
        "forward, top-5, batch 1": lambda _: forward(1),
        "forward, top-5, batch 64": lambda _: forward(BATCH_SIZE),
        "pipeline, top-5, one text": lambda counter: pipeline(inputs[counter % len(inputs)], top_k=5),
        "evaluate, 4 batches of 64": lambda _: trainer.evaluate(),
        "train, 4 steps of 64": lambda _: trainer.train(),
    }


class _FlatTopK(torch.nn.Linear):
    def forward(self, features: torch.Tensor) -> Any:
        return super().forward(features).log_softmax(-1).topk(5)


def onnx_heads(head: Any, features: torch.Tensor, folder: str) -> list[dict[str, Any]]:
    paths, example = {name: Path(folder, f"{name}.onnx") for name in ("ours", "flat")}, features[:2]
    mr.export_onnx(head, paths["ours"], {"features": example})
    flat = _FlatTopK(head.hidden_size, head.num_labels).eval()
    torch.onnx.export(flat, (example,), paths["flat"], dynamic_shapes=[{0: "batch"}], verbose=False)
    rows = []
    for size in (1, BATCH_SIZE):
        inputs, times = features[: 32 * size].view(32, size, -1), {}
        for name, path in paths.items():
            run = onnx_runner(path)
            times |= milliseconds({name: lambda i, run=run, x=inputs: run(x[i % 32])})
        rows.append({"interface": f"ONNX Runtime, head alone, batch {size}", **times})
    return rows


def main() -> None:
    arguments = parser(__doc__, data=True)
    arguments.add_argument("--sets", nargs="+", default=["banking77", "geonames"])
    arguments.add_argument("--onnx", action="store_true")
    args, rows = arguments.parse_args(), []
    tf.logging.set_verbosity_error()
    tokenizer = tf.AutoTokenizer.from_pretrained(MINILM)
    for data in args.sets:
        runs = Runs(data, load_features(data, args.data, args.cache, args.device), args.cache)
        head, (features, answers) = runs.best("ours"), runs.splits["test"]
        texts = [row["text"] for row in read_rows(args.data / data / "test.jsonl.gz")[: 4 * BATCH_SIZE]]
        labels, examples = head.num_labels, (texts, answers[: len(texts)].tolist())
        ours = mr.MixedRadixForSequenceClassification.from_pretrained(MINILM, num_labels=labels)
        ours.classifier = head
        flat = tf.AutoModelForSequenceClassification.from_pretrained(MINILM, num_labels=labels)
        with tempfile.TemporaryDirectory() as folder:
            found = onnx_heads(head, features, folder) if args.onnx else []
            calls = {
                name: interfaces(model, tokenizer, *examples, folder, args.device)
                for name, model in (("ours", ours), ("flat", flat))
            }
            for interface in calls["ours"]:
                found.append(
                    {"interface": interface, **milliseconds({name: calls[name][interface] for name in calls}, rounds=2)}
                )
        rows += [{"labels": labels, **row, "x": row["flat"] / row["ours"]} for row in found]
    report(rows, args.output)


if __name__ == "__main__":
    main()
