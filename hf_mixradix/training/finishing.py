"""What a Trainer passes to `finish`: which data is held out, and which steps its arguments and its setup allow."""

import logging

from transformers import Trainer

from ..backbones.batches import Collator, Examples, is_read_once, label_column, shuffled_rows
from ..fitting.calibration import can_calibrate
from ..fitting.dataset_encoder import DatasetEncoder
from ..fitting.finishing import LEAST_BEAM, blends_texts, encode_held_out, finish, has_search_to_tune
from ..fitting.placing import place_trained_vocabulary
from .arguments import option
from .data import encoding_batch_size, evaluation_sets, training_set
from .wrappers import core_model

logger = logging.getLogger(__name__)


def finish_training(trainer: Trainer, collator: Collator, beam_before_training: int, has_own_loss: bool) -> None:
    """Finish a Trainer's model on its first evaluation set. Call it on all processes.

    Args:
        collator: Makes a batch from the data sets' raw examples.
        beam_before_training: The beam width that the model needed then, or 0. Without held-out examples the beam
            stays at least as wide, since training inputs cannot show that a narrower one is enough.
        has_own_loss: Such a loss may give the scores another meaning, so the model is then not calibrated.
    """
    model = core_model(trainer.model)
    if trainer.is_fsdp_enabled:
        if blends_texts(model):
            logger.warning(
                "The model is sharded, so its label texts are not blended; load it, and call blend_label_texts."
            )
        return

    batch_size = encoding_batch_size(trainer)
    train = training_set(trainer)
    plan = model.head.plan
    has_untrained_routing = plan.routed and not plan.options.hard_negatives and model.head.index_state != "fresh"
    may_place = option(trainer.args, "place_labels") != "never" and not is_read_once(train)
    if has_untrained_routing and may_place and train is not None:
        place_trained_vocabulary(DatasetEncoder(model, collator, batch_size, progress=False), train)

    tunes_search = option(trainer.args, "settle_beam") and has_search_to_tune(model)
    calibrates = option(trainer.args, "calibrate") and can_calibrate(model) and not has_own_loss
    uses_labels = calibrates or model.ngrams is not None or blends_texts(model)

    held_out = None
    examples = _held_out_examples(trainer)
    if examples is not None and (tunes_search or uses_labels):
        has_labels = _has_labels(examples, collator)
        if tunes_search or has_labels:
            held_out = encode_held_out(model, examples, collator, batch_size, to_calibrate=calibrates and has_labels)
    finish(
        model,
        held_out,
        train=train,
        tune_search=tunes_search,
        calibrate=calibrates,
        collator=collator,
        batch_size=batch_size,
        least_beam=beam_before_training if held_out is None else LEAST_BEAM,
    )


def _held_out_examples(trainer: Trainer) -> Examples | None:
    """Return the first evaluation set, unless it is the training set, would be used up by reading, or is empty."""
    candidates = evaluation_sets(trainer)
    if not candidates:
        return None
    examples = candidates[0]
    if examples is trainer.train_dataset or is_read_once(examples):
        return None
    is_empty = next(shuffled_rows(examples, 1), None) is None
    return None if is_empty else examples


def _has_labels(examples: Examples, collator: Collator) -> bool:
    """Ask the collator, since it may make the labels itself."""
    example = next(shuffled_rows(examples, 1))
    return label_column(collator([example])) is not None
