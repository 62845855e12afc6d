"""Saving a model that a command made, with a record of its training data."""

import json
from collections.abc import Mapping
from pathlib import Path

from ..hub.staging import staged
from ..models.saving import write_card
from ..serving.predictor import RECORD_FILE
from ..tasks.base import MixedRadixModel


def save_model(
    model: MixedRadixModel, folder: Path, record: Mapping[str, object], held_out_name: str, repo_id: str | None = None
) -> list[str]:
    """Save the model with its tokenizer or processor, all or nothing, and return the files' names.

    Args:
        record: The contents of `RECORD_FILE`. Its accuracy is replaced if the model has one.
        held_out_name, repo_id: For the model card.
    """
    accuracy = model.fitted.accuracy
    if accuracy:
        record = {**record, "accuracy": accuracy}
    with staged(folder) as staging:
        model.save_pretrained(staging)
        (staging / RECORD_FILE).write_text(json.dumps(record))
        write_card(model, staging, repo_id or str(folder), dataset=held_out_name)
        return [path.name for path in staging.iterdir()]
