"""The record of all that was fitted on held-out examples after training. A model saves it as fitted.json."""

import base64
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..codes.planner import whole_number
from ..kernels.bounds import EARLY_STOP_MARGINS
from .promises import Calibration
from .watch import Fingerprint


class SearchSettings(NamedTuple):
    """The cheapest search that `settle_beam` found to be good enough."""

    beam_width: int
    """The fixed beam of an exported graph; the label count if no beam is quicker than scoring every label."""
    full_scan: bool = False
    """Whether a tree must score every group, since its adaptive search missed too many labels."""
    early_stop: int = 0
    """The CPU's adaptive search stops by this entry of `EARLY_STOP_MARGINS`."""


class OodWeights(NamedTuple):
    """A logistic model of whether an input is in distribution. See `kernels.ood`."""

    shift: float
    per_logit: float
    per_length: float
    log_count: float


class Blend(NamedTuple):
    """How the label texts were blended into the rows. `tree.blending` has the formulas."""

    extra_length: float
    extra_bias: float
    """What the row of a label with no example got, beyond what its text predicts."""
    coefficients: list[float] | None = None
    """Those of the labels with examples. Format 2 did not save them."""

    @property
    def boost(self) -> tuple[float, float]:
        return self.extra_length, self.extra_bias


class Corrections(NamedTuple):
    """The inputs that updates have learnt, with their top logits before that. See `fitting.learnt`."""

    top_k: int
    table: str
    """Base64 of an entry for each input, sorted by hash."""

    @staticmethod
    def entry_type(top_k: int) -> np.dtype[np.void]:
        return np.dtype([("hash", "<i8"), ("labels", "<u4", (top_k,)), ("logits", "<f2", (top_k,))])

    @classmethod
    def of(cls, entries: NDArray[np.void]) -> "Corrections":
        return cls(entries["labels"].shape[1], base64.b64encode(entries.tobytes()).decode())

    def entries(self) -> NDArray[np.void]:
        return np.frombuffer(base64.b64decode(self.table, validate=True), self.entry_type(self.top_k))


class Int8Check(NamedTuple):
    """Held-out examples showed no loss with the backbone's layers in int8. See `fitting.int8`."""

    weights_hash: int
    """Of those layers. The check holds as long as they are the same."""
    error: float
    """How far the rounding may move the log-odds of a score. It is measured again with each calibration."""


@dataclass(frozen=True)
class Fitted:
    """Each part is None or empty until it is fitted, and again once the weights that it describes have changed."""

    blend: Blend | None = None
    """The texts stay in the rows whatever changes afterwards, so this stays too."""
    corrections: Corrections | None = field(default=None, repr=False)
    """They stay learnt, so this stays too."""
    int8: Int8Check | None = None
    """It names the weights that it is true of."""
    has_added_labels: bool = False
    """Whether labels were added after training."""

    search: SearchSettings | None = None
    ood: OodWeights | None = None
    head_fingerprint: Fingerprint | None = None
    """Of the head that every part but those above was fitted to."""

    calibration: Calibration | None = None
    metrics: Mapping[str, float] = field(default_factory=dict)
    encoder_fingerprint: Fingerprint | None = None
    """Of the backbone and any other layers before the head, which `calibration` and `metrics` depend on too."""

    @property
    def accuracy(self) -> float | None:
        """The share of held-out examples whose top label was right, for one label an example or several."""
        return self.metrics.get("accuracy", self.metrics.get("precision_at_1"))

    @property
    def describes_weights(self) -> bool:
        """Whether it has a part that a change to the weights would outdate."""
        return bool(self.search or self.ood or self.calibration or self.metrics)

    def after_head_change(self) -> "Fitted":
        return Fitted(self.blend, self.corrections, self.int8, self.has_added_labels)

    def after_encoder_change(self) -> "Fitted":
        return replace(self, calibration=None, metrics={}, encoder_fingerprint=None)

    def after_edit(self) -> "Fitted":
        """Return what holds after an edit that keeps the search good: rescaling, compressing or changing labels."""
        return replace(self.after_head_change(), search=self.search)

    def to_dict(self) -> dict[str, Any]:
        saved: dict[str, Any] = {"metrics": dict(self.metrics), "has_added_labels": self.has_added_labels}
        for name in _TUPLE_PARTS:
            part = getattr(self, name)
            saved[name] = None if part is None else part._asdict()
        saved["calibration"] = None if self.calibration is None else self.calibration.to_dict()
        return saved

    @classmethod
    def from_dict(cls, saved: Mapping[str, Any]) -> "Fitted":
        """Raise a ValueError, TypeError or KeyError if `saved` is not what `to_dict` gave."""
        saved = {"corrections": None, "int8": None, **saved}
        parts = {name: kind(**saved[name]) for name, kind in _TUPLE_PARTS.items() if saved[name] is not None}
        if saved["calibration"] is not None:
            parts["calibration"] = Calibration.from_dict(saved["calibration"])
        fitted = cls(metrics=dict(saved["metrics"]), has_added_labels=bool(saved.get("has_added_labels")), **parts)
        if fitted.search is not None:
            whole_number("beam_width", fitted.search.beam_width, 1)
            whole_number("early_stop", fitted.search.early_stop, 0, len(EARLY_STOP_MARGINS) - 1)
        _check_finite("ood", fitted.ood or ())
        _check_finite("int8", fitted.int8 or ())
        if fitted.blend is not None:
            _check_finite("blend", [*fitted.blend.boost, *(fitted.blend.coefficients or ())])
        if fitted.corrections is not None:
            logits = fitted.corrections.entries()["logits"]
            if not logits.size or not np.isfinite(logits).all():
                raise ValueError("corrections must hold finite logits")
        return fitted


_TUPLE_PARTS: dict[str, Any] = {
    "search": SearchSettings,
    "ood": OodWeights,
    "blend": Blend,
    "corrections": Corrections,
    "int8": Int8Check,
    "head_fingerprint": Fingerprint,
    "encoder_fingerprint": Fingerprint,
}


def _check_finite(name: str, values: Sequence[float]) -> None:
    if not all(map(math.isfinite, values)):
        raise ValueError(f"{name} is {values}, but must hold finite numbers")
