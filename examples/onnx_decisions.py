"""Decide with a folder from `hf-mixradix export --output-dir`. It needs only onnxruntime and tokenizers.

python examples/onnx_decisions.py FOLDER --precision 0.95 < texts.txt
"""

import argparse
import itertools
import json
import sys
from pathlib import Path

import numpy as np
import onnxruntime
from tokenizers import Tokenizer

FIELDS = {"input_ids": "ids", "attention_mask": "attention_mask", "token_type_ids": "type_ids"}


class Coder:
    def __init__(self, folder: Path, precision: float, back_off: bool = False) -> None:
        self.session = onnxruntime.InferenceSession(folder / "model.onnx")
        self.tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
        self.labels = json.loads((folder / "labels.json").read_bytes())
        self.thresholds, self.back_off = json.loads((folder / "thresholds.json").read_bytes()), back_off
        levels = self.thresholds["levels"]
        if not levels or levels[-1]["precision"] < precision:
            raise ValueError(f"precision is {precision}, but the model promises {[one['precision'] for one in levels]}")
        self.level = next(level for level in levels if level["precision"] >= precision)

    def decide(self, texts: list[str]) -> list[str | list[str] | None]:
        """Return each text's label, or its list of labels; None sends it to a person."""
        encoded = self.tokenizer.encode_batch([text if text.strip() else "." for text in texts])
        names = (one.name for one in self.session.get_inputs())
        inputs = {name: np.array([getattr(row, FIELDS[name]) for row in encoded], np.int64) for name in names}
        log_probs, ids = (found[:, : self.thresholds["top_k"]] for found in self.session.run(None, inputs))
        rows = zip(texts, ids, np.exp(log_probs, dtype=float), strict=True)
        return [self.decision(top, scores) if text.strip() else None for text, top, scores in rows]

    def decision(self, ids: np.ndarray, scores: np.ndarray) -> str | list[str] | None:
        names = [self.labels["names"][index] if self.labels["names"] else f"LABEL_{index}" for index in ids]
        if sure := [name for name, score in zip(names, scores, strict=True) if score >= self.level["threshold"]]:
            return sure if self.thresholds["multi_label"] else sure[0]
        for parent in self.path(names[0])[1:] if self.back_off and self.level["parent_threshold"] else ():
            if scores[[parent in self.path(name) for name in names]].sum() >= self.level["parent_threshold"]:
                return parent
        return None

    def path(self, name: str) -> list[str]:
        """Return a label and its ancestors, the deepest first."""
        return [name, *self.path(self.labels["parents"][name])] if name in self.labels["parents"] else [name]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--precision", type=float, default=0.95)
    parser.add_argument("--back-off", action="store_true")
    coder = Coder(**vars(parser.parse_args()))
    while lines := [line.rstrip("\n") for line in itertools.islice(sys.stdin, 32)]:
        for line, decision in zip(lines, coder.decide(lines), strict=True):
            print(json.dumps({"text": line, "decision": decision}))
