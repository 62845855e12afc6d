"""Reading what formats 1 and 2 kept in config.json, and format 3 keeps in fitted.json."""

import hashlib
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch

from ..heads.fitted import Blend, OodWeights
from ..heads.promises import Calibration
from .network import MixedRadixNetwork

DIGEST_SAMPLE = 1024


def read_old_record(model: MixedRadixNetwork, saved_config: Mapping[str, Any]) -> None:
    """Add to a loaded model's record what its config held. The head has read its own search settings."""
    fitted = model.fitted
    if saved_config.get("doubt"):
        fitted = replace(fitted, ood=OodWeights(*saved_config["doubt"]))
    if saved_config.get("unseen_shares"):
        fitted = replace(fitted, blend=Blend(*saved_config["unseen_shares"]))
    if saved_config.get("calibration"):
        calibration = dict(saved_config["calibration"])
        if _old_digest(model) in (None, calibration.pop("weights")):
            fitted = replace(fitted, calibration=Calibration.from_dict(calibration))
    model.record_fitted(fitted)


@torch.no_grad()
def _old_digest(model: MixedRadixNetwork) -> str | None:
    """Return the digest by which format 2 tied a calibration to its weights; None if some are offloaded."""
    parts = [model.backbone, model.head.scorer, model.ngrams, getattr(model, "dense", None)]
    unused = set() if model.config.pooling == "pooler" else {"pooler"}
    digests = []
    for part in filter(None, parts):
        for name, tensor in part.state_dict().items():
            if not tensor.is_floating_point() or not unused.isdisjoint(name.split(".")):
                continue
            if tensor.is_meta:
                return None
            sample = tensor if tensor.ndim == 1 else tensor.flatten()[:: tensor.numel() // DIGEST_SAMPLE | 1]
            digests.append(hashlib.sha256(sample.bfloat16().float().numpy(force=True).tobytes()).digest())
    return hashlib.sha256(b"".join(sorted(digests))).hexdigest()[:16]
