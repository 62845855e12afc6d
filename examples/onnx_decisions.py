"""Decide with a folder from `hf-mixradix export --output-dir`. It needs only onnxruntime and tokenizers.

python examples/onnx_decisions.py FOLDER --precision 0.95 < texts.txt
"""

import argparse
import hashlib
import itertools
import json
import os
import sys
import unicodedata
from pathlib import Path

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # Otherwise ONNX Runtime reports its use to Microsoft.

import numpy as np
import onnxruntime
from tokenizers import Tokenizer

ENCODING_FIELDS = {"input_ids": "ids", "attention_mask": "attention_mask", "token_type_ids": "type_ids"}
"""Each input that the graph may have, and the attribute of a tokenizer's `Encoding` that holds it."""
BATCH_SIZE = 32

Decision = str | list[str] | None
"""A label, or the labels of a multi-label model. None sends the text to a person."""


def ruling_key(text: str) -> str:
    folded = " ".join(unicodedata.normalize("NFKC", text).casefold().split())
    return hashlib.sha256(folded.encode()).hexdigest()[:16]


class Coder:
    """Labels the texts that it can at the given precision. With `back_off`, it may answer with a label's ancestor."""

    def __init__(self, folder: Path, precision: float, back_off: bool = False) -> None:
        self.session = onnxruntime.InferenceSession(folder / "model.onnx")
        self.tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
        labels = json.loads((folder / "labels.json").read_bytes())
        self.names = labels["names"]
        self.parents = labels["parents"]
        self.rulings = labels["rulings"]
        self.back_off = back_off

        thresholds = json.loads((folder / "thresholds.json").read_bytes())
        self.top_k = thresholds["top_k"]
        self.multi_label = thresholds["multi_label"]
        promises = thresholds["levels"]  # In rising order of precision.
        sufficient = [promise for promise in promises if promise["precision"] >= precision]
        if not sufficient:
            precisions = [promise["precision"] for promise in promises]
            raise ValueError(f"precision is {precision}, but the model promises {precisions}")
        self.threshold = sufficient[0]["threshold"]
        self.parent_threshold = sufficient[0]["parent_threshold"]

    def decide(self, texts: list[str]) -> list[Decision]:
        # A blank text gets no decision, but the graph needs a token for it.
        all_ids, all_scores = self.top_labels([text if text.strip() else "." for text in texts])
        decisions = []
        for text, ids, scores in zip(texts, all_ids, all_scores, strict=True):
            ruling = self.ruling(text)
            if ruling:
                decisions.append(self.ruled_decision(ruling[1:]))
            else:
                decisions.append(self.decision(ids, scores) if text.strip() else None)
        return decisions

    def ruling(self, text: str) -> list[str] | None:
        """Return the kind of a text's ruling, and then its labels. One that was given as tokens goes first."""
        if not self.rulings:
            return None
        encoding = self.tokenizer.encode(text, add_special_tokens=False)
        if self.tokenizer.token_to_id(getattr(self.tokenizer.model, "unk_token", None) or "") not in encoding.ids:
            as_read = self.rulings.get("read:" + ruling_key(self.tokenizer.decode(encoding.ids)))
            if as_read and as_read[0] == "as read":
                return as_read
        return self.rulings.get(ruling_key(text))

    def ruled_decision(self, names: list[str]) -> Decision:
        if not names:
            return None
        if self.multi_label:
            return names
        is_group = names[0] in self.parents.values() and names[0] not in self.names
        return None if is_group and not self.back_off else names[0]

    def top_labels(self, texts: list[str]) -> tuple[np.ndarray, np.ndarray]:
        """Return `[texts, top_k]` label ids, best first, and their probabilities."""
        encodings = self.tokenizer.encode_batch(texts)
        inputs = {}
        for graph_input in self.session.get_inputs():
            field = ENCODING_FIELDS[graph_input.name]
            inputs[graph_input.name] = np.array([getattr(encoding, field) for encoding in encodings], np.int64)
        log_probs, ids = self.session.run(None, inputs)
        return ids[:, : self.top_k], np.exp(log_probs[:, : self.top_k], dtype=float)

    def decision(self, ids: np.ndarray, scores: np.ndarray) -> Decision:
        names = [self.names[index] if self.names else f"LABEL_{index}" for index in ids]
        confident = [name for name, score in zip(names, scores, strict=True) if score >= self.threshold]
        if confident:
            return confident if self.multi_label else confident[0]
        if self.back_off and self.parent_threshold:
            return self.confident_ancestor(names, scores)
        return None

    def confident_ancestor(self, names: list[str], scores: np.ndarray) -> str | None:
        """Return the best label's deepest ancestor under which the scores add up to the threshold."""
        for ancestor in self.path(names[0])[1:]:
            is_below = [ancestor in self.path(name) for name in names]
            if scores[is_below].sum() >= self.parent_threshold:
                return ancestor
        return None

    def path(self, name: str) -> list[str]:
        """Return a label and its ancestors, the deepest first."""
        path = [name]
        while path[-1] in self.parents:
            path.append(self.parents[path[-1]])
        return path


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--precision", type=float, default=0.95)
    parser.add_argument("--back-off", action="store_true")
    args = parser.parse_args()
    coder = Coder(args.folder, args.precision, args.back_off)
    while lines := list(itertools.islice(sys.stdin, BATCH_SIZE)):
        texts = [line.rstrip("\n") for line in lines]
        for text, decision in zip(texts, coder.decide(texts), strict=True):
            print(json.dumps({"text": text, "decision": decision}))


if __name__ == "__main__":
    main()
