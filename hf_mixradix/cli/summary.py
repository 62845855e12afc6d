"""The last steps of `train` and `update`: saving a model, and saying how good it is."""

import json
from pathlib import Path
from typing import Any

from ..hub.staging import staged
from ..models.saving import write_card
from ..recipe.data import TrainingData
from ..recipe.held_out import live_labels, top_accuracy
from ..recipe.splitting import KEPT_TEXTS, MIN_EXAMPLES, count_distinct
from ..serving.predictor import RECORD_FILE

SHOWN_PRECISIONS = (0.9, 0.95)


def save(model: Any, folder: Path, record: dict[str, Any], name: str, **card: Any) -> list[str]:
    """Save a model with its tokenizer or processor, all or nothing, and return the files' names."""
    record = record | ({"accuracy": accuracy} if (accuracy := top_accuracy(model.results)) else {})
    with staged(folder) as staging:
        model.save_pretrained(staging)
        model.processing_class.save_pretrained(staging)
        (staging / RECORD_FILE).write_text(json.dumps(record))
        write_card(model, staging, name, **card)
        return [path.name for path in staging.iterdir()]


def summary(model: Any, data: TrainingData) -> str:
    if not (held := len(data.held_out)):
        return f"{_why_unmeasured(data)}, so accuracy was not measured (--validation-file would do so)."
    said = (
        f"{top_accuracy(model.results):.1%} right{' with its top label' * data.multi_label} on {held:,} held-out rows"
    )
    counts, ids = data.held_out.counts(), live_labels(model)
    if not data.multi_label and (unseen := sum(count for label, count in counts.items() if label not in ids)):
        said += f", of which {unseen:,} have a label that the model lacks and count as wrong"
    if unmeasured := len(ids - counts.keys()):
        said += f"; {unmeasured:,} labels have no row among them"
    levels = model.calibration.levels if model.calibration else []
    shown = [level for level in levels if level.precision in SHOWN_PRECISIONS] or levels[-1:]
    offers = " and ".join(f"{level.coverage:.0%} at --precision {level.precision:g}" for level in shown)
    return f"{said}.\n" + (f"Of such rows, it can decide about {offers}." if shown else "It can promise no precision.")


def _why_unmeasured(data: TrainingData) -> str:
    if len(data.train) < MIN_EXAMPLES:
        return f"nothing is held out of fewer than {MIN_EXAMPLES} rows"
    texts = count_distinct(data.train)
    return f"none of their {texts:,} different texts could be held out, since each label keeps {KEPT_TEXTS}"
