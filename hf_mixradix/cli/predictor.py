"""Loading a model for a command, and reading a table for it."""

from collections.abc import Sequence

import transformers

from ..recipe.tokens import warn_of_unknown_tokens
from ..serving.predictor import Predictor as Predictor
from ..tables.examples import Examples
from ..tables.reading import InputTable
from ..tasks.base import MixedRadixModel


def quiet_libraries() -> None:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()


def model_of(predictor: Predictor) -> MixedRadixModel:
    """Return the model with its tokenizer or processor attached, as the recipe needs it."""
    predictor.model.processing_class = predictor.processor
    return predictor.model


def usual_accuracy(predictor: Predictor) -> float | None:
    """Return the model's latest held-out accuracy. The folder's record keeps it through updates that measure none."""
    return predictor.record.get("accuracy", predictor.model.fitted.accuracy)


def table_for(predictor: Predictor, table: InputTable) -> InputTable:
    """Return the table, to be read as the model's training file was."""
    if table.path.is_dir() != predictor.reads_images:
        wanted = "images, so give a folder of them" if predictor.reads_images else "texts, so give a file"
        raise ValueError(f"--input-file is {table.name}, but {predictor.name} reads {wanted}")
    return table.remembering(predictor.record.get("columns"), predictor.multi_label)


def examples_for(predictor: Predictor, table: InputTable | None) -> Examples:
    """Read a labelled table for the model. No table gives no examples."""
    if table is None:
        return Examples.of((), predictor.multi_label)
    return Examples.read(table_for(predictor, table))


def file_name(table: InputTable | None) -> str:
    return "" if table is None else table.short_name


def check_texts(predictor: Predictor, texts: Sequence[str]) -> None:
    if not predictor.reads_images:
        warn_of_unknown_tokens(predictor.processor, texts)
