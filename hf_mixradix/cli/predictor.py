"""Loading a model for a command, and reading a table for it."""

from collections.abc import Sequence

import transformers

from ..recipe.tokens import mention_unknown
from ..serving.predictor import Predictor as Predictor
from ..tables.reading import InputTable


def quiet_libraries() -> None:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()


def table_for(predictor: Predictor, table: InputTable) -> InputTable:
    """Return the table, to be read as the model's training rows were."""
    if table.path.is_dir() != predictor.reads_images:
        wanted = "images, so give a folder of them" if predictor.reads_images else "texts, so give a file"
        raise ValueError(f"--input-file is {table.name}, but {predictor.name} reads {wanted}")
    return table.remembering(predictor.record.get("columns"), predictor.multi_label)


def check_texts(predictor: Predictor, texts: Sequence[str]) -> None:
    if not predictor.reads_images:
        mention_unknown(predictor.processor, texts)
