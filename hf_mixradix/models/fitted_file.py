"""fitted.json: the saved form of a model's record of what was fitted on held-out examples."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ..heads.fitted import Fitted
from ..hub.files import find_file
from .migrations import read_old_record
from .network import MixedRadixNetwork

FITTED_FILE = "fitted.json"
FIRST_FORMAT_WITH_FILE = 3


def write_fitted(model: MixedRadixNetwork, directory: Path) -> None:
    """Write the file even for an empty record, so that it replaces an earlier model's."""
    (directory / FITTED_FILE).write_text(json.dumps(model.fitted.to_dict(), indent=1))


def read_fitted(model: MixedRadixNetwork, source: str, saved_config: Mapping[str, Any], **hub: Any) -> None:
    """Give a model that was just loaded from `source` its record. Without the file, nothing counts as fitted."""
    if saved_config.get("format_version", 1) < FIRST_FORMAT_WITH_FILE:
        read_old_record(model, saved_config)
        return
    path = find_file(source, FITTED_FILE, **hub)
    if path is None:
        return
    try:
        fitted = Fitted.from_dict(json.loads(path.read_bytes()))
    except (ValueError, TypeError, KeyError) as error:
        raise ValueError(
            f"{FITTED_FILE} in {source} is damaged ({error!r}); restore it, or delete it and calibrate again"
        ) from error
    model.head.scorer.state.restore_fitted(fitted)
