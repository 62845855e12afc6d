"""One run of the Trainer over a command's rows, with the settings that suit their number and the model."""

import math
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from ..backbones.ngrams.model import NgramModel
from ..fitting.sampling import padding_collator
from ..heads.labels import IGNORED
from ..messages import shows_bars
from ..serving.inputs import opened_images
from ..tables.examples import Examples
from ..training.arguments import MixedRadixTrainingArguments
from ..training.optimizer import head_learning_rate
from ..training.trainer import MixedRadixTrainer
from .data import TrainOptions
from .progress import Progress

LARGE_BACKBONE = 50_000_000
LEAST_STEPS = 30
FEW_ROWS, MANY_ROWS = 20_000, 100_000


class EncodedRows(torch.utils.data.Dataset[dict[str, Any]]):
    """Model inputs that are made as they are read, so that only the texts or paths stay in memory.

    Args:
        known: If given, other labels are ignored.
    """

    def __init__(self, examples: Examples, processor: Any, known: set[str] | None = None) -> None:
        self.examples, self.processor, self.known = examples, processor, known
        self.columns = examples.table["text"].combine_chunks(), examples.table["label"].combine_chunks()

    def __len__(self) -> int:
        return len(self.examples)

    def __getitem__(self, index: int) -> dict[str, Any]:
        return self._encoded(*([column[index].as_py()] for column in self.columns))[0]

    def __getitems__(self, indices: Sequence[int]) -> list[dict[str, Any]]:
        return self._encoded(*(column.take(list(indices)).to_pylist() for column in self.columns))

    def _encoded(self, texts: list[str], labels: list[Any]) -> list[dict[str, Any]]:
        if self.examples.are_images:
            inputs = self.processor(opened_images(texts), return_tensors="pt")
        else:
            inputs = self.processor(texts, truncation=True, return_attention_mask=False)
        if (known := self.known) is not None and self.examples.multi_label:
            labels = [[label for label in row if label in known] for row in labels]
        elif known is not None:
            labels = [label if label in known else IGNORED for label in labels]
        names = (*inputs, "labels")
        return [dict(zip(names, values, strict=True)) for values in zip(*inputs.values(), labels, strict=True)]


def settings_for(model: Any, options: TrainOptions, rows: int) -> dict[str, Any]:
    """Return the training arguments that decide what is learnt."""
    rows, rate = max(1, rows), options.learning_rate
    if (alone := isinstance(model.backbone, NgramModel)) or options.freeze_backbone:
        size, most = rows / 100 if alone else rows**0.5, 256
        epochs = 6 if rows < (MANY_ROWS if alone else FEW_ROWS) else 4
        if model.head.plan.multi_label and rows >= FEW_ROWS:  # Each row teaches several labels.
            size, epochs = rows / 300, 3
        own: dict[str, Any] = {"ngram_learning_rate": rate}
    else:
        size, most, epochs = rows**0.5 / 2, 64, 4 if rows < FEW_ROWS else 2
        usual = 1e-4 if model.backbone.num_parameters() < LARGE_BACKBONE else 3e-5
        order = "group_by_length" if model.modality == "text" else "random"
        own = {"learning_rate": usual if rate is None else rate, "train_sampling_strategy": order}
    batch = options.batch_size or min(most, max(8, 2 ** round(math.log2(size))))
    if alone and model.head.plan.multi_label:  # Most of its labels are rare, and their rows soon overfit.
        own["head_learning_rate"] = head_learning_rate(model.head, batch) / 2
    return own | {
        "per_device_train_batch_size": batch,
        "per_device_eval_batch_size": most,
        "num_train_epochs": options.epochs or max(epochs, math.ceil(LEAST_STEPS * batch / rows)),
    }


def has_fast_bfloat16() -> bool:
    if torch.accelerator.is_available():
        return torch.cuda.is_available() and torch.cuda.is_bf16_supported(including_emulation=False)
    return bool(torch.cpu._is_avx512_bf16_supported())


def precomputed(model: Any, rows: EncodedRows, rounded: bool = True) -> list[dict[str, Any]]:
    """Run the backbone over the rows once; if `rounded`, in bf16 where that is quicker."""
    device = torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
    with torch.autocast(device.type, torch.bfloat16, enabled=rounded and has_fast_bfloat16()):
        return model.to(device).precompute_features(rows, batch_size=128, progress=shows_bars()) if len(rows) else []


def fit(model: Any, options: TrainOptions, rows: Sequence[Any], title: str, folder: Path | None = None) -> None:
    """Train a model on the first of two data sets, and settle it on the second. Checkpoints go into `folder`."""
    tunes = not (options.freeze_backbone or isinstance(model.backbone, NgramModel))
    with tempfile.TemporaryDirectory() as scratch:
        args = MixedRadixTrainingArguments(
            str(folder or scratch),
            seed=options.seed,
            save_strategy="steps" if folder else "no",
            save_steps=0.2 if tunes or len(rows[0]) > MANY_ROWS else 0.5,
            save_total_limit=1,
            logging_steps=0.1,
            report_to="none",
            disable_tqdm=not shows_bars(),
            use_cpu=not torch.accelerator.is_available(),
            bf16=tunes and has_fast_bfloat16(),
            remove_unused_columns=False,
            calibrate=False,
            **settings_for(model, options, len(rows[0])),
        )
        model.backbone.requires_grad_(not options.freeze_backbone)
        model.freeze_unused()
        processor = model.processing_class
        trainer = MixedRadixTrainer(model, args, padding_collator(model), rows[0], rows[1] or None, processor)
        Progress(title).attach(trainer)
        trainer.train(resume_from_checkpoint=bool(folder and options.resume))
    trainer.accelerator.unwrap_model(model, keep_fp32_wrapper=False).eval()
