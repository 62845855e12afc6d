"""When a Trainer places the labels: before the first step, or after a warm-up."""

from collections.abc import Callable
from typing import Any, NamedTuple

from transformers import Trainer, TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from ..backbones.batches import Collator, is_read_once
from ..fitting.hybrid import fit_hybrid_ngrams
from ..fitting.sampling import count_labels
from ..fitting.vocabulary import fit_vocabulary
from ..heads.head import MixedRadixClassificationHead
from ..tasks.base import MixedRadixModel
from .arguments import option
from .data import encoding_batch_size
from .scratch import backbone_trains_from_scratch
from .wrappers import core_model

# Chosen by hand.
WARMUP_SHARE = 0.1
"""The default warm-up, as a share of the run's steps."""
MAX_WARMUP_STEPS = 500
MAX_WARMUP_SCORES = 2**25
"""The most warm-up steps times labels, since an unplaced tree scores every label."""
WARM_EXAMPLES_PER_LABEL = 4
"""A tree whose warm-up saw this many of the median label keeps its rows: restarting cost 2.7 points on Omniglot."""


class _DelayedPlacement(NamedTuple):
    step: int
    restart: bool
    """Whether to initialise the head anew, discarding what it learnt in the warm-up."""


class Placement(TrainerCallback):
    """Places a Trainer's labels, at once or before a later step.

    Args:
        make_collator: Returns a collator for the data set's raw examples.
    """

    def __init__(self, trainer: Trainer, make_collator: Callable[[], Collator]) -> None:
        self._trainer = trainer
        self._make_collator = make_collator
        self._delayed: _DelayedPlacement | None = None
        self.beam_before_training = 0
        """The last beam width that was tuned before training changed the weights, or 0."""

    @property
    def _model(self) -> MixedRadixModel:
        return core_model(self._trainer.model)

    def schedule(self, max_steps: int, resuming: bool) -> None:
        """Place the labels now, or after a warm-up if the features of an untrained backbone would mean nothing yet.

        Call it before the model is wrapped or sharded.
        """
        trainer = self._trainer
        model = self._model
        self._delayed = None
        # Choosing the vocabulary of hybrid features resizes their table, so it cannot wait for a warm-up.
        if trainer.train_dataset is not None:
            fit_hybrid_ngrams(model, trainer.train_dataset, self._make_collator(), encoding_batch_size(trainer))

        mode = option(trainer.args, "place_labels")
        if model.can_generate() and mode != "never":
            if not resuming and not is_read_once(trainer.train_dataset) and trainer.train_dataset is not None:
                fit_vocabulary(model, trainer.train_dataset, self._make_collator())
            if not model.head.plan.options.hard_negatives:  # It needs no routing until it is finished.
                return
        again = not resuming and (mode == "again" or _is_placed_from_texts_alone(model))
        is_due = again or not model.head.is_placed
        if mode == "never" or not is_due or not _learns_from_placement(model.head):
            return
        if is_read_once(trainer.train_dataset):
            raise ValueError(
                "train_dataset can be read only once, and placing the labels would use up its first examples; make "
                "its __iter__ start again, or call model.place_labels on other examples first"
            )

        if trainer.is_fsdp_enabled:
            # Sharded weights cannot be written after a warm-up, and a checkpoint brings its own placement.
            if not resuming:
                model.to(trainer.args.device)
                self._place()
            return

        warmup_steps = option(trainer.args, "placement_warmup_steps")
        if warmup_steps is None:
            warmup_steps = _default_warmup_steps(model, max_steps, resuming, again)
        if warmup_steps:
            step = min(warmup_steps, max_steps - 1)
            self._delayed = _DelayedPlacement(step, self._restarts_head(warmup_steps, resuming))
        else:
            self._place()

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        self._remember_beam()

    def on_step_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        delayed = self._delayed
        if delayed is None or state.global_step < delayed.step:
            return
        self._delayed = None
        self._place(delayed.restart)
        self._remember_beam()

    def _remember_beam(self) -> None:
        search = self._model.head.fitted.search
        self.beam_before_training = search.beam_width if search else 0

    def _restarts_head(self, warmup_steps: int, resuming: bool) -> bool:
        """Whether placing after this warm-up should initialise the head anew."""
        head = self._model.head
        if head.is_trained and not resuming:
            return False
        if not head.plan.has_rows:
            return True
        # Rows that saw too few examples in the warm-up say less about their labels than class means do.
        examples_seen = warmup_steps * self._trainer.get_total_train_batch_size(self._trainer.args)
        if examples_seen < WARM_EXAMPLES_PER_LABEL * head.num_labels:
            return True
        return examples_seen * self._median_label_share() < WARM_EXAMPLES_PER_LABEL

    def _median_label_share(self) -> float:
        """Return the share of the examples that have the median label, which is small where labels are skewed."""
        dataset = self._trainer.train_dataset
        assert dataset is not None
        counts = count_labels(self._model, dataset)
        num_examples = int(counts[-1])
        if not num_examples:  # Only the collator knows the labels.
            return 1 / self._model.head.num_labels
        label_counts = counts[:-1]
        return int(label_counts[label_counts > 0].median()) / num_examples

    def _place(self, restart: bool | None = None) -> None:
        trainer = self._trainer
        model = self._model
        with trainer.accelerator.autocast():
            model.place_labels(
                trainer.train_dataset,
                data_collator=self._make_collator(),
                batch_size=encoding_batch_size(trainer),
                progress=not trainer.args.disable_tqdm,
                restart=restart,
            )
        # The optimizer's moments from the warm-up describe weights that have just been replaced.
        if restart and trainer.optimizer is not None:
            for parameter in model.head.parameters():
                trainer.optimizer.state.pop(parameter, None)


def _is_placed_from_texts_alone(model: MixedRadixModel) -> bool:
    """Whether the labels were placed from their texts, before the model had seen any example."""
    head = model.head
    return model.reads_label_texts and head.is_placed and not head.is_trained and not head.label_counts.any()


def _learns_from_placement(head: MixedRadixClassificationHead) -> bool:
    """Whether the head may change, and placing would set something: a tree's rows, or the labels' codes."""
    is_trainable = any(parameter.requires_grad for parameter in head.parameters())
    return is_trainable and (head.plan.has_rows or head.plan.options.placement == "learned")


def _default_warmup_steps(model: MixedRadixModel, max_steps: int, resuming: bool, again: bool) -> int:
    steps = min(int(WARMUP_SHARE * max_steps), MAX_WARMUP_STEPS, MAX_WARMUP_SCORES // model.head.num_labels)
    if resuming:  # Its labels are unplaced only if the run was interrupted during the warm-up.
        return steps
    head_is_new = not model.head.is_trained or model.head.adopted
    if head_is_new and not again and backbone_trains_from_scratch(model):
        return steps
    return 0
