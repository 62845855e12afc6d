"""When a Trainer places the labels."""

import functools
from collections.abc import Callable
from typing import Any

from transformers import Trainer, TrainerCallback

from ..backbones.batches import Collator, is_read_once
from ..backbones.inspection import is_pretrained
from ..backbones.ngrams.model import NgramModel
from ..fitting.hybrid import fit_hybrid_ngrams
from ..tasks.base import MixedRadixModel
from .arguments import option
from .callbacks import core_model

WARMUP_SHARE = 0.1
MAX_WARMUP_STEPS = 500
WARMUP_SCORES = 2**25
"""Warm-up steps times labels, at most: an unplaced tree scores every label."""
WARM_ROWS = 4


def evaluation_sets(trainer: Trainer) -> list[Any]:
    found = trainer.eval_dataset
    return list(found.values()) if isinstance(found, dict) else [] if found is None else [found]


class Placement(TrainerCallback):
    """Places a Trainer's labels, at once or before a later step. `make_collator` gives a collator for its raw rows."""

    def __init__(self, trainer: Trainer, make_collator: Callable[[], Collator]) -> None:
        self.trainer, self.make_collator, self.step = trainer, make_collator, 0
        self.action: Callable[[], None] | None = None
        self.settled_beam = 0
        """The last beam that was measured before the weights changed, or 0."""

    @property
    def model(self) -> MixedRadixModel:
        return core_model(self.trainer.model)  # type: ignore[arg-type]

    def _note_beam(self) -> None:
        search = self.model.head.fitted.search
        self.settled_beam = search.beam_width if search else 0

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._note_beam()

    def on_step_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if self.action is not None and state.global_step >= self.step:
            action, self.action = self.action, None
            action()
            self._note_beam()

    def sampling(self) -> dict[str, Any]:
        """Return the `data_collator` and the `batch_size` for running the backbone outside training."""
        args = self.trainer.args
        size = self.trainer.get_total_train_batch_size(args) // (args.gradient_accumulation_steps * args.world_size)
        size = max(1, size // max(1, args.n_gpu))  # Encoding runs on one device, within what training found to fit.
        size = size if args.auto_find_batch_size else max(size, args.per_device_eval_batch_size)
        return {"data_collator": self.make_collator(), "batch_size": size}

    def schedule(self, max_steps: int, resuming: bool) -> None:
        """Place the labels now, or after a warm-up if the features of an untrained backbone would mean nothing yet."""
        trainer = self.trainer
        head, mode, self.action = self.model.head, option(trainer.args, "place_labels"), None
        # Before the table is wrapped or sharded.
        fit_hybrid_ngrams(self.model, trainer.train_dataset, **self.sampling())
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
            self.model.place_labels(trainer.train_dataset, **self.sampling(), progress=progress, restart=restart)
        # Moments from a warm-up describe weights that have just been replaced.
        if restart and trainer.optimizer is not None:
            for parameter in self.model.head.parameters():
                trainer.optimizer.state.pop(parameter, None)
