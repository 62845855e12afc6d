"""What a Trainer passes to `finish`: which data is held out, and which steps its arguments and its setup allow."""

import itertools
import logging
from collections.abc import Iterable, Mapping

import numpy as np
import torch
import xxhash
from transformers import Trainer

from ..backbones.batches import Collator, Example, Examples, is_read_once, is_stream, label_column, shuffled_rows
from ..fitting.calibration import can_calibrate
from ..fitting.dataset_encoder import UNLIMITED, DatasetEncoder
from ..fitting.dataset_labels import check_class_names
from ..fitting.finishing import (
    CALIBRATION_EXAMPLES,
    LEAST_BEAM,
    blends_texts,
    encode_held_out,
    finish,
    has_search_to_tune,
)
from ..fitting.placing import place_trained_vocabulary
from ..fitting.repeats import Hashes, has_copies
from .arguments import option
from .data import encoding_batch_size, evaluation_sets, training_set
from .wrappers import core_model

logger = logging.getLogger(__name__)

# Chosen by hand.
COMPARED_EXAMPLES = 2**17
"""The evaluation set is compared with this many training examples, and with all only if those show copies."""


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
    if calibrates and examples is not None and train is not None:
        check_class_names(model, examples)  # A list of the examples no longer has their `ClassLabel`.
        examples = _without_copies(examples, train)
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


def _without_copies(held_out: Examples, train: Examples) -> Examples | None:
    """Leave out the examples that training saw, if they are more than chance explains. Return None if none is left.

    Only tokens and features are compared, since images and sounds are slow to read, and often augmented.
    """
    if is_stream(held_out) or is_stream(train):
        return held_out
    if not all(_is_comparable(next(shuffled_rows(dataset, 1))) for dataset in (held_out, train)):
        return held_out
    sample = list(shuffled_rows(held_out, CALIBRATION_EXAMPLES))
    hashes = _hashes(sample)
    if not has_copies(hashes, _hashes(shuffled_rows(train, COMPARED_EXAMPLES))):
        return held_out
    is_seen = np.isin(hashes, _hashes(shuffled_rows(train, UNLIMITED)))
    unseen = list(itertools.compress(sample, ~is_seen))
    outcome = "The model is calibrated on the others" if unseen else "The model is not calibrated"
    logger.warning(
        f"{is_seen.sum():,} of {len(sample):,} examples of eval_dataset repeat a training example, more than chance "
        f"explains, so its metrics are too high. {outcome}."
    )
    return unseen or None


def _is_comparable(example: Example) -> bool:
    return isinstance(example, Mapping) and ("input_ids" in example or "features" in example)


def _hashes(examples: Iterable[Example]) -> Hashes:
    return np.fromiter(map(_input_hash, examples), np.int64)


def _input_hash(example: Example) -> int:
    """Hash an example's tokens, without their padding; or else its features."""
    if "input_ids" in example:
        values = torch.as_tensor(example["input_ids"])
        if "attention_mask" in example:
            values = values[torch.as_tensor(example["attention_mask"]).bool()]
    else:
        values = torch.as_tensor(example["features"])
    return xxhash.xxh3_64_intdigest(values.float().numpy(force=True).tobytes()) >> 1  # It fits an int64.


def _has_labels(examples: Examples, collator: Collator) -> bool:
    """Ask the collator, since it may make the labels itself."""
    example = next(shuffled_rows(examples, 1))
    return label_column(collator([example])) is not None
