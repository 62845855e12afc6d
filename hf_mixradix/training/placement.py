"""When a Trainer places the labels, and how it chooses the beam and calibrates afterwards."""

import functools
import logging
from collections.abc import Callable
from typing import Any

from transformers import Trainer, TrainerCallback

from ..backbones.batches import Collator, is_read_once, is_stream, label_column, shuffled_rows
from ..backbones.inspection import is_pretrained
from ..backbones.ngrams.model import NgramModel
from ..fitting.calibration import can_calibrate
from ..fitting.hybrid import choose_mix, fit_beside
from ..fitting.sampling import DatasetEncoder
from ..tasks.base import MixedRadixModel
from .arguments import option
from .callbacks import core_model

logger = logging.getLogger(__name__)

WARMUP_SHARE = 0.1
MAX_WARMUP_STEPS = 500
WARMUP_SCORES = 2**25
"""Warm-up steps times labels, at most: an unplaced tree scores every label."""
WARM_ROWS = 4
LEAST_BEAM = 16


def evaluation_sets(trainer: Trainer) -> list[Any]:
    found = trainer.eval_dataset
    return list(found.values()) if isinstance(found, dict) else [] if found is None else [found]


class Placement(TrainerCallback):
    """Places a Trainer's labels, at once or before a later step. `make_collator` gives a collator for its raw rows."""

    def __init__(self, trainer: Trainer, make_collator: Callable[[], Collator]) -> None:
        self.trainer, self.make_collator, self.step = trainer, make_collator, 0
        self.action: Callable[[], None] | None = None

    @property
    def model(self) -> MixedRadixModel:
        return core_model(self.trainer.model)  # type: ignore[arg-type]

    def on_step_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if self.action is not None and state.global_step >= self.step:
            action, self.action = self.action, None
            action()

    def _sampling(self) -> dict[str, Any]:
        args = self.trainer.args
        size = self.trainer.get_total_train_batch_size(args) // (args.gradient_accumulation_steps * args.world_size)
        size = max(1, size // max(1, args.n_gpu))  # Encoding runs on one device, within what training found to fit.
        size = size if args.auto_find_batch_size else max(size, args.per_device_eval_batch_size)
        return {"data_collator": self.make_collator(), "batch_size": size}

    def schedule(self, max_steps: int, resuming: bool) -> None:
        """Place the labels now, or after a warm-up if the features of an untrained backbone would mean nothing yet."""
        trainer = self.trainer
        head, mode, self.action = self.model.head, option(trainer.args, "place_labels"), None
        fit_beside(self.model, trainer.train_dataset, **self._sampling())  # Before the table is wrapped or sharded.
        from_book_alone = self.model.reads_label_texts and not (head.is_trained or head.label_counts.any())
        again = (mode == "again" or (from_book_alone and head.is_placed)) and not resuming
        useful = head.plan.has_rows or head.plan.options.placement == "learned"
        trainable = any(parameter.requires_grad for parameter in head.parameters())
        if mode == "never" or (head.is_placed and not again) or not (useful and trainable):
            return
        if is_read_once(trainer.train_dataset):
            raise ValueError(
                "train_dataset can be read only once, and placing the labels would use up its first rows; make its "
                "__iter__ start again, or call model.place_labels on other rows first"
            )
        if trainer.is_fsdp_enabled:
            # Sharded weights cannot be written later, and a checkpoint brings its own placement.
            if not resuming:
                self.model.to(trainer.args.device)
                self._place(restart=None)
            return
        steps = option(trainer.args, "placement_warmup_steps")
        if steps is None:
            backbone = self.model.backbone
            telling = isinstance(backbone, NgramModel) or is_pretrained(backbone)
            untrained = not telling and any(p.requires_grad for p in backbone.parameters())
            fresh = not head.is_trained or head.adopted
            steps = min(int(WARMUP_SHARE * max_steps), MAX_WARMUP_STEPS, WARMUP_SCORES // head.num_labels)
            steps *= resuming or (untrained and fresh and not again)
        if steps:
            self.step = min(steps, max_steps - 1)
            # Rows that saw too few examples in the warm-up say less about their labels than class means do.
            seen = steps * trainer.get_total_train_batch_size(trainer.args)
            thin = not head.plan.has_rows or seen < WARM_ROWS * head.num_labels
            restart = thin and (resuming or not head.is_trained)
            self.action = functools.partial(self._place, restart=restart)
        else:
            self._place(restart=None)

    def _place(self, restart: bool | None) -> None:
        trainer, progress = self.trainer, not self.trainer.args.disable_tqdm
        with trainer.accelerator.autocast():
            self.model.place_labels(trainer.train_dataset, **self._sampling(), progress=progress, restart=restart)
        # Moments from a warm-up describe weights that have just been replaced.
        if restart and trainer.optimizer is not None:
            for parameter in self.model.head.parameters():
                trainer.optimizer.state.pop(parameter, None)

    def settle_beam(self) -> None:
        """Choose the beam of the trained model, on the evaluation inputs if there are some."""
        trainer, head = self.trainer, self.model.head
        if option(trainer.args, "settle_beam") and head.plan.routed and head.is_placed and not trainer.is_fsdp_enabled:
            # Training inputs are easy to route, so they can only show that a beam is too narrow.
            held_out = evaluation_sets(trainer)
            if not held_out and is_stream(trainer.train_dataset) and next(iter(trainer.train_dataset), None) is None:  # type: ignore[arg-type]
                return
            least = LEAST_BEAM if held_out else max(head.settled_beam, head.plan.default_beam)
            with trainer.accelerator.autocast():
                self.model.settle_beam((held_out or [trainer.train_dataset])[0], **self._sampling(), least=least)

    def _held_out(self) -> Any:
        """Return the first evaluation set, if that has labels and can be read again."""
        for rows in evaluation_sets(self.trainer)[:1]:
            unusable = is_read_once(rows) or rows is self.trainer.train_dataset
            first = None if unusable else next(shuffled_rows(rows, 1), None)
            if first is not None and label_column(self.make_collator()([first])):
                return rows
        return None

    def choose_mix(self) -> None:
        """Weigh any n-grams against the backbone, on the held-out rows if there are some."""
        if self.model.ngrams and not self.trainer.is_fsdp_enabled and (rows := self._held_out()) is not None:
            with self.trainer.accelerator.autocast():
                collator, size = self._sampling().values()
                choose_mix(DatasetEncoder(self.model, collator, size, progress=False), rows)

    def blend_label_texts(self) -> None:
        """Put the labels' texts into the trained rows, if the model reads them."""
        trainer, model = self.trainer, self.model
        if not (model.reads_label_texts and model.head.tree.rows.weight.requires_grad):
            return
        if trainer.is_fsdp_enabled:
            logger.warning(
                "The model is sharded, so its label texts are not blended; load it, and call blend_label_texts."
            )
            return
        with trainer.accelerator.autocast():
            model.blend_label_texts(trainer.train_dataset, self._held_out(), **self._sampling())

    def calibrate(self) -> None:
        """Calibrate the trained model on the held-out rows, if there are some."""
        trainer, model = self.trainer, self.model
        able = can_calibrate(model) and not trainer.is_fsdp_enabled and not getattr(trainer, "has_own_loss", False)
        if able and option(trainer.args, "calibrate") and (rows := self._held_out()) is not None:
            model.calibrate(rows, **self._sampling())
