"""all-MiniLM-L6-v2 with a stock flat head and with ours, through each interface that users call."""

import argparse
import tempfile
from pathlib import Path

import torch
import transformers as tf
from torch import Tensor, nn

import hf_mixradix as mr

from .accuracy import TrainedHeads
from .common import MINILM, TIMED_BATCH_SIZES, TimedCall, cycling, milliseconds, onnx_runner, parser, report
from .features import read_examples, texts_of
from .results import Measurements

BATCH_SIZE = 64
TRAINER_STEPS = 4
ONNX_BATCHES = 32


def make_trainer(
    model: tf.PreTrainedModel,
    tokenizer: tf.PreTrainedTokenizerBase,
    texts: list[str],
    labels: list[int],
    folder: str,
    device: torch.device,
) -> tf.Trainer:
    examples = [{**tokenizer(text), "labels": label} for text, label in zip(texts, labels, strict=True)]
    args = mr.MixedRadixTrainingArguments(
        folder,
        settle_beam=False,
        per_device_train_batch_size=BATCH_SIZE,
        per_device_eval_batch_size=BATCH_SIZE,
        num_train_epochs=1,
        save_strategy="no",
        disable_tqdm=True,
        report_to="none",
        use_cpu=device.type == "cpu",
    )
    data = {"train_dataset": examples, "eval_dataset": examples, "processing_class": tokenizer}
    if isinstance(model, mr.MixedRadixForSequenceClassification):
        trainer = mr.MixedRadixTrainer(model, args, **data)
    else:  # The stock Trainer reports accuracy only if it is told how.
        trainer = tf.Trainer(
            model,
            args,
            preprocess_logits_for_metrics=lambda logits, _: logits.topk(5).indices,
            compute_metrics=lambda found: {"accuracy": (found.predictions[:, 0] == found.label_ids).mean()},
            **data,
        )
    trainer.remove_callback(tf.PrinterCallback)
    return trainer


def user_calls(trainer: tf.Trainer, texts: list[str], device: torch.device) -> dict[str, TimedCall]:
    """Return the calls to time on a trainer's model, by name."""
    model = trainer.model
    tokenizer = trainer.processing_class
    is_ours = isinstance(model, mr.MixedRadixForSequenceClassification)
    batches = {size: tokenizer(texts[:size], padding=True, return_tensors="pt").to(device) for size in (1, BATCH_SIZE)}
    make_pipeline = mr.pipeline if is_ours else tf.pipeline
    pipeline = make_pipeline("text-classification", model, tokenizer=tokenizer, device=device)

    @torch.no_grad()
    def forward(size: int) -> object:
        if is_ours:
            return model(**batches[size], top_k=5)
        return model(**batches[size]).logits.topk(5)

    return {
        "forward with top_k=5, batch 1": lambda _: forward(1),
        f"forward with top_k=5, batch {BATCH_SIZE}": lambda _: forward(BATCH_SIZE),
        "pipeline, top-5, one text": lambda counter: pipeline(texts[counter % len(texts)], top_k=5),
        f"evaluate, batch {BATCH_SIZE}": lambda _: trainer.evaluate(),
        f"a Trainer run of {TRAINER_STEPS} steps, batch {BATCH_SIZE}": lambda _: trainer.train(),
    }


class FlatTopK(nn.Linear):
    def forward(self, features: Tensor) -> tuple[Tensor, Tensor]:
        return super().forward(features).log_softmax(-1).topk(5)


def onnx_times(head: mr.MixedRadixClassificationHead, features: Tensor, folder: str) -> dict[str, dict[str, float]]:
    """Return the milliseconds of both exported heads, by the name of the call."""
    paths = {name: Path(folder, f"{name}.onnx") for name in ("ours", "flat")}
    mr.export_onnx(head, paths["ours"], {"features": features[:2]})
    flat = FlatTopK(head.hidden_size, head.num_labels).eval()
    torch.onnx.export(flat, (features[:2],), paths["flat"], dynamic_shapes=[{0: "batch"}], verbose=False)
    found = {}
    for size in TIMED_BATCH_SIZES:
        times = {}
        for name, path in paths.items():
            times |= milliseconds({name: cycling(onnx_runner(path), features[: ONNX_BATCHES * size], size)})
        found[f"the head alone in ONNX Runtime, batch {size}"] = times
    return found


def measure(name: str, args: argparse.Namespace) -> list[Measurements]:
    heads = TrainedHeads(name, args)
    head = heads.best("ours")
    features, label_ids = heads.splits["test"]
    texts = texts_of(read_examples(args.data / name, "test")[: TRAINER_STEPS * BATCH_SIZE])
    labels = label_ids[: len(texts)].tolist()
    tokenizer = tf.AutoTokenizer.from_pretrained(MINILM)
    models = {
        "ours": mr.MixedRadixForSequenceClassification.from_pretrained(MINILM, num_labels=head.num_labels),
        "flat": tf.AutoModelForSequenceClassification.from_pretrained(MINILM, num_labels=head.num_labels),
    }
    models["ours"].classifier = head

    with tempfile.TemporaryDirectory() as folder:
        times = onnx_times(head, features, folder) if args.onnx else {}  # Before the Trainer changes the head.
        calls = {}
        for kind, model in models.items():
            trainer = make_trainer(model, tokenizer, texts, labels, folder, args.device)
            calls[kind] = user_calls(trainer, texts, args.device)
        for call in calls["ours"]:
            times[call] = milliseconds({kind: calls[kind][call] for kind in models}, rounds=2)
    return [
        {
            "data": name,
            "call": call,
            "our ms": pair["ours"],
            "flat's ms": pair["flat"],
            "times as fast as flat": pair["flat"] / pair["ours"],
        }
        for call, pair in times.items()
    ]


def main() -> None:
    arguments = parser(__doc__, data=True)
    arguments.add_argument("--sets", nargs="+", default=["banking77", "geonames"])
    arguments.add_argument("--onnx", action="store_true")
    args = arguments.parse_args()
    tf.logging.set_verbosity_error()
    rows = []
    for name in args.sets:
        rows += measure(name, args)
    report(args, "whole_model", ["data", "call"], rows)


if __name__ == "__main__":
    main()
