"""What a Trainer passes to `finish`: which data is held out, and which steps its arguments and its setup allow."""

import logging

from transformers import Trainer

from ..backbones.batches import Collator, Examples, is_read_once, label_column, row_count, shuffled_rows
from ..fitting.calibration import can_calibrate
from ..fitting.finishing import LEAST_BEAM, blends_texts, encode_held_out, finish, has_search_to_tune
from .arguments import option
from .callbacks import core_model
from .placement import evaluation_sets

logger = logging.getLogger(__name__)


def finish_training(trainer: Trainer, collator: Collator, batch_size: int, settled_beam: int) -> None:
    """Finish a Trainer's model.

    Args:
        settled_beam: The beam that the model needed before training. Training inputs cannot show a narrower one good.
    """
    model = core_model(trainer.model)  # type: ignore[arg-type]
    if trainer.is_fsdp_enabled:
        if blends_texts(model):
            logger.warning(
                "The model is sharded, so its label texts are not blended; load it, and call blend_label_texts."
            )
        return
    train = trainer.train_dataset
    if train is not None and row_count(train) == 0:
        train = None
    tunes = option(trainer.args, "settle_beam") and has_search_to_tune(model)
    # A loss of the user's own may give the scores another meaning.
    calibrates = option(trainer.args, "calibrate") and can_calibrate(model) and not getattr(trainer, "has_own_loss", 0)
    needs_labels = calibrates or model.ngrams is not None or blends_texts(model)

    held_out = None
    examples = _held_out(trainer)
    if examples is not None and (tunes or needs_labels):
        is_labelled = label_column(collator([next(shuffled_rows(examples, 1))])) is not None
        if tunes or is_labelled:
            held_out = encode_held_out(model, examples, collator, batch_size, to_calibrate=calibrates and is_labelled)
    finish(
        model,
        held_out,
        train=train,
        tune_search=tunes,
        calibrate=calibrates,
        collator=collator,
        batch_size=batch_size,
        least_beam=settled_beam if held_out is None else LEAST_BEAM,
    )


def _held_out(trainer: Trainer) -> Examples | None:
    """Return the first evaluation set, unless it is empty, is the training set, or would be used up."""
    examples = next(iter(evaluation_sets(trainer)), None)
    if examples is None or examples is trainer.train_dataset or is_read_once(examples):
        return None
    return None if next(shuffled_rows(examples, 1), None) is None else examples
