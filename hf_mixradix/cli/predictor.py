"""Running a saved text classifier over rows, a bounded number at a time."""

import itertools
import json
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor
from tqdm.auto import tqdm
from transformers import AutoConfig
from transformers.utils import cached_file

from ..models import MixedRadixConfig, MixedRadixForSequenceClassification
from ..models.features import Sampler
from ..models.saving import source_processor
from .tables import Row, Table
from .tokens import mention_unknown, prepare_tokenizer

RECORD_FILE = "training_data.json"
"""What `train` saw: the columns' names, and each label's number of rows."""
ROWS_AT_ONCE = 2048
TOKENS_AT_ONCE = 4096


def quiet_libraries() -> None:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()


def saved_config(source: str) -> MixedRadixConfig:
    if not Path(source).exists() and not re.fullmatch(r"\w[^/]*/[^/]+", source):
        raise ValueError(f"there is no folder {source}; give a saved model's folder, or a Hub id such as user/model")
    config = AutoConfig.from_pretrained(source)
    if not isinstance(config, MixedRadixConfig):
        raise ValueError(f"{source} is not a mixed-radix model; make one with `hf-mixradix train` or `convert`")
    return config


class Predictor:
    def __init__(self, source: str) -> None:
        quiet_libraries()
        saved_config(source)
        self.model = MixedRadixForSequenceClassification.from_pretrained(source)
        self.model.to(torch.accelerator.current_accelerator(check_available=True) or "cpu")
        self.tokenizer = source_processor(self.model)
        if self.tokenizer is None or self.model.is_per_position:
            raise ValueError(f"{source} must be a classifier of whole texts, with its tokenizer saved beside it")
        prepare_tokenizer(self.tokenizer, self.model.backbone.base_model)
        path = cached_file(source, RECORD_FILE, _raise_exceptions_for_missing_entries=False)
        self.record: dict[str, Any] = json.loads(Path(path).read_bytes()) if path else {}

    def rows(self, table: Table) -> Iterator[Row]:
        """Read a table by the columns that the model was trained with."""
        rows = iter(table.remembering(self.record.get("columns"), False))
        first = list(itertools.islice(rows, ROWS_AT_ONCE))
        mention_unknown(self.tokenizer, [row.text for row in first])
        return itertools.chain(first, rows)

    @torch.no_grad()
    def features(self, rows: Iterable[Row]) -> Iterator[tuple[list[Row], Tensor]]:
        """Yield runs of rows, in order, with their `[rows, hidden]` features."""
        rows, model = iter(rows), self.model
        sampler = Sampler(model, batch_size=128, progress=False, max_tokens=TOKENS_AT_ONCE)
        with tqdm(unit=" rows", disable=None) as progress:
            while part := list(itertools.islice(rows, ROWS_AT_ONCE)):
                texts = [row.text if row.text.strip() else "." for row in part]
                inputs = self.tokenizer(texts, truncation=True)
                encoded = [dict(zip(inputs, values, strict=True)) for values in zip(*inputs.values(), strict=True)]
                features = sampler.features(encoded)[0].to(model.device, torch.float32)
                yield part, features
                progress.update(len(part))
