"""The systems of `benchmarks.text`, and the settings that each one tries on each data set."""

from dataclasses import dataclass
from typing import Any

from .common import MINILM

Settings = dict[str, Any]

MULTI_LABEL = ["tib", "wiki_categories"]
MELO = ["melo_de", "melo_pl"]
"""These have no validation split, so no peer is tuned on them. A test title may have several right labels."""
SETS = ["banking77", "onet", "icd10cm", "geonames", *MELO, *MULTI_LABEL]


@dataclass
class Grid:
    """How to tune one system.

    Args:
        kind: Its class in `text_worker`.
        trials: For each set that it runs on, the first settings and then the changes to try, in order.
        beams: The widths that its search may have, narrowest first.
        source: The system whose tuned model it starts from.
    """

    kind: str
    trials: dict[str, list[Settings]]
    beams: tuple[int, ...] = ()
    source: str | None = None


COUNTS = {"words": [[1, 2]], "chars": [[2, 4]], "min_df": 1}
PRESENCE = {"words": [[1, 1]], "chars": [[2, 4]], "min_df": 1, "binary": True}
FEATURES = {
    "banking77": COUNTS,
    "onet": COUNTS,
    "icd10cm": PRESENCE,
    "geonames": PRESENCE | {"words": [], "chars": [[1, 3]]},
    "tib": COUNTS | {"chars": [[4, 4]]},
    "wiki_categories": COUNTS | {"chars": []},
}

MULTI_LABEL_CHANGES: list[Settings] = [
    *({"Cp": positive, "Cn": negative} for positive, negative in ((1, 1), (4, 0.5), (8, 1), (16, 2), (2, 0.25))),
    *({"post_processor": name} for name in ("l1-hinge", "l2-hinge", "sigmoid")),
    *({"words": lengths} for lengths in ([[1, 1]], [[1, 1], [2, 2]])),
    {"binary": True},
    {"min_df": 2},
    *({"bias": bias} for bias in (0.3, 3)),
    *({"threshold": threshold} for threshold in (0.05, 0.2)),
    *({"max_leaf_size": size} for size in (30, 400)),
    {"nr_splits": 64},
]
"""They are tried on a part of the examples, and the best settings then learn all."""

PECOS: dict[str, list[Settings]] = {
    "banking77": [COUNTS, {"Cp": 2, "Cn": 2}, {"words": [[1, 1]]}, {"binary": True}],
    "onet": [
        COUNTS,
        *({"chars": lengths} for lengths in ([], [[3, 3]], [[3, 5]], [[2, 2], [3, 3], [4, 4]])),
        *({"words": lengths} for lengths in ([[1, 1]], [])),
        {"min_df": 2},
        *({"Cp": positive, "Cn": negative} for positive, negative in ((0.5, 0.5), (2, 2), (4, 1))),
        {"threshold": 0.03},
        {"max_leaf_size": 400},
        {"negative_sampling_scheme": "tfn+man"},
    ],
    "icd10cm": [FEATURES["icd10cm"] | {"Cp": 16, "Cn": 4}],
    "geonames": [FEATURES["geonames"] | {"Cp": 16, "Cn": 2}],
    "tib": [
        FEATURES["tib"] | {"Cp": 2, "Cn": 1, "stride": 5},
        *({"chars": lengths} for lengths in ([], [[3, 3]], [[5, 5]], [[3, 5]])),
        *MULTI_LABEL_CHANGES,
        {"stride": 1},
    ],
    "wiki_categories": [
        FEATURES["wiki_categories"] | {"Cp": 4, "Cn": 1, "stride": 8},
        *({"chars": lengths} for lengths in ([[4, 4]], [[5, 5]])),
        *({"words": lengths} for lengths in ([[1, 3]], [[1, 2], [3, 3]])),
        *MULTI_LABEL_CHANGES,
        {"stride": 1},
    ],
}
# Character trigrams alone cost PECOS little accuracy and save it much time, so a claim of speed must meet these too.
QUICK_PECOS = {name: [PECOS[name][0] | {"chars": [[3, 3]]}] for name in ("onet", "icd10cm")}
QUICK_PECOS["tib"] = [FEATURES["tib"] | {"Cp": 2, "Cn": 1}]
QUICK_PECOS["wiki_categories"] = [FEATURES["wiki_categories"] | {"Cp": 4, "Cn": 1}]

ONE_TREE = {"n_trees": 1, "linear_c": 2}
OMIKUJI: dict[str, list[Settings]] = {
    "banking77": [COUNTS | ONE_TREE],
    "onet": [COUNTS | ONE_TREE, {"n_trees": 3}],
    "icd10cm": [FEATURES["icd10cm"] | ONE_TREE | {"linear_c": 8}],
    "geonames": [FEATURES["geonames"] | ONE_TREE | {"linear_c": 8}],
    "tib": [FEATURES["tib"] | ONE_TREE],
    "wiki_categories": [FEATURES["wiki_categories"] | ONE_TREE],
}

SUBWORDS = {"dim": 64, "minn": 3, "maxn": 5, "wordNgrams": 1, "bucket": 200_000, "lr": 1.0, "epoch": 10}
FASTTEXT: dict[str, list[Settings]] = {
    "banking77": [SUBWORDS | {"loss": "softmax", "epoch": 25}],
    "onet": [SUBWORDS | {"loss": "softmax"}],
    "icd10cm": [SUBWORDS | {"loss": "ns", "neg": 50, "epoch": 25}],
    "geonames": [SUBWORDS | {"loss": "ns", "neg": 50, "epoch": 25, "minn": 2, "maxn": 4}],
}
DIGITS = {"qnorm": True, "qout": True, "cutoff": 50_000, "dsub": 2}
QUANTIZED = {name: [DIGITS] for name in ("onet", "icd10cm", "geonames")}

FINE_TUNING = {"model": MINILM, "learning_rate": 3e-4, "head_learning_rate": 5e-3, "per_device_train_batch_size": 128}
STOCK: dict[str, list[Settings]] = {
    "banking77": [FINE_TUNING | {"num_train_epochs": 4}],
    "onet": [FINE_TUNING | {"num_train_epochs": 3}],
}
FROZEN = {"tib": "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2", "wiki_categories": MINILM}
QUICK = {"onet": 2, "icd10cm": 1}
"""Epochs, for a run that is about as accurate as PECOS."""

SYSTEMS = {
    "ngrams": Grid("Ours", {name: [{"model": "ngrams"}] for name in SETS}),
    "ngrams-quick": Grid("Ours", {name: [{"model": "ngrams", "epochs": epochs}] for name, epochs in QUICK.items()}),
    "default": Grid("Ours", {name: [{}] for name in SETS}),
    "frozen": Grid("Ours", {name: [{"model": model, "freeze-backbone": True}] for name, model in FROZEN.items()}),
    "pecos": Grid("Pecos", PECOS, beams=(2, 5, 10, 30)),
    "pecos-quick": Grid("Pecos", QUICK_PECOS, beams=(2, 5, 10)),
    "omikuji": Grid("Omikuji", OMIKUJI, beams=(2, 5, 10)),
    "fasttext": Grid("FastText", FASTTEXT),
    "fasttext-quantized": Grid("FastText", QUANTIZED, source="fasttext"),
    "stock": Grid("Stock", STOCK),
}
