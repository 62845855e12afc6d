"""The monthly loop on onet, with its code book: corrections, rows coded to a group, a revision, and explanations.

Each part runs the command on files, with n-grams unless `--explained` names another model of onet.
"""

import random
import re
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path

import numpy as np

from hf_mixradix import Predictor

from .common import parser, report
from .features import Example, labels_of, read_examples, texts_of
from .results import Measurements
from .update import command_seconds, write_examples

CORRECTED_TEXTS = 20
REPEATS = 100
"""The training file has each of the texts that are later ruled so many times."""
MONTHLY_CORRECTIONS = 200
GROUPED_SHARE = 0.2
REVISED_PAIRS = 25
"""So many pairs of sibling codes are merged, and as many split. Every other code is renamed."""
EXAMPLES_OF_A_PART = 5
EXPLAINED_TEXTS = 1000


def group_of(code: str) -> str:
    """Return a code's minor group."""
    return code[:4]


def recoded(examples: list[Example], new_codes: Mapping[str, str]) -> list[Example]:
    return [{"text": one["text"], "label": new_codes.get(one["label"], one["label"])} for one in examples]


class Office:
    """Runs the command in a folder, on onet."""

    def __init__(self, data: Path, folder: Path, split: str) -> None:
        self.folder = folder
        self.train = read_examples(data, "train")
        self.validation = read_examples(data, "validation")
        self.test = read_examples(data, split)
        self.titles = {one["label"]: one["name"] for one in read_examples(data, "labels")}

    def file(self, name: str, rows: list[Example]) -> Path:
        write_examples(self.folder / f"{name}.jsonl", rows)
        return self.folder / f"{name}.jsonl"

    def book(self, titles: Mapping[str, str], parent: Callable[[str], str] = group_of) -> Path:
        rows = [{"label": code, "text": title, "parent": parent(code)} for code, title in titles.items()]
        groups = [{"label": group, "text": group, "parent": ""} for group in sorted(set(map(parent, titles)))]
        return self.file("book", rows + groups)

    def trained(self, name: str, train: list[Example], validation: list[Example], book: Path, *flags: str) -> Path:
        output = self.folder / name
        if not output.exists():
            files = "--train-file", self.file("train", train), "--validation-file", self.file("held", validation)
            command_seconds("train", "--model", "ngrams", *files, "--label-file", book, *flags, "--output-dir", output)
        return output

    def updated(self, model: Path, *words: str | Path) -> Path:
        command_seconds("update", model, *words, "--output-dir", self.folder / "updated", "--overwrite")
        return self.folder / "updated"

    def base(self) -> Path:
        return self.trained("base", self.train, self.validation, self.book(self.titles))


def first_labels(model: Path, examples: list[Example]) -> list[str]:
    answers = Predictor(model).predict(texts_of(examples), top_k=1)
    return [answer["predictions"][0]["label"] if answer["predictions"] else "" for answer in answers]


def top_1(model: Path, examples: list[Example], level: Callable[[str], str] = str) -> float:
    pairs = zip(first_labels(model, examples), labels_of(examples), strict=True)
    return 100 * float(np.mean([level(given) == level(right) for given, right in pairs]))


def corrections(office: Office) -> list[Measurements]:
    """Move common texts to a sibling code; and correct some of the errors among the validation rows."""
    draw = random.Random(0)
    common = draw.sample(office.train, CORRECTED_TEXTS)
    model = office.trained("common", office.train + common * REPEATS, office.validation, office.book(office.titles))
    moved = []
    for one in common:
        others = sorted(code for code in office.titles if code[:2] == one["label"][:2] and code != one["label"])
        moved.append({"text": one["text"].upper(), "label": draw.choice(others)})
    pairs = zip(office.validation, first_labels(model, office.validation), strict=True)
    errors = [one for one, given in pairs if given != one["label"]][:MONTHLY_CORRECTIONS]

    rows: list[Measurements] = []
    for name, given in {f"{len(moved)} common texts": moved, f"{len(errors)} errors": errors}.items():
        updated = office.updated(model, "--train-file", office.file("corrections", given))
        respelt = [{"text": f" {one['text'].lower()} ", "label": one["label"]} for one in given]
        row: Measurements = {"corrections": name, "obeyed, %": top_1(updated, respelt)}
        rows.append(row | {"top-1 before": top_1(model, office.test), "top-1 after": top_1(updated, office.test)})
    return rows


def groups(office: Office) -> list[Measurements]:
    """Code a share of the training rows only to their group."""
    train = random.Random(0).sample(office.train, len(office.train))
    count = round(GROUPED_SHARE * len(train))
    coded = train[count:]
    grouped = coded + recoded(train[:count], {code: group_of(code) for code in office.titles})
    book = office.book(office.titles)
    models = {
        "teach their group": office.trained("grouped", grouped, office.validation, book),
        "are left out": office.trained("dropped", coded, office.validation, book),
    }
    flat_book = office.file(
        "flat",
        [
            {"label": code, "text": office.titles.get(code, code)}
            for code in sorted({*office.titles, *labels_of(grouped)})
        ],
    )
    models["are labels"] = office.trained(
        "rivals", grouped, office.validation, flat_book, "--label-file-hierarchy=none"
    )
    models["have their full codes"] = office.base()
    return [
        {"those rows": name, "top-1": top_1(model, office.test), "group right": top_1(model, office.test, group_of)}
        for name, model in models.items()
    ]


def revision(office: Office) -> list[Measurements]:
    """Make up a revision from pairs of siblings, which only one of the two books tells apart."""
    codes = sorted(set(labels_of(office.train)))
    siblings = [pair for pair in zip(codes[::2], codes[1::2], strict=False) if len(set(map(group_of, pair))) == 1]
    pairs = random.Random(0).sample(siblings, 2 * REVISED_PAIRS)
    merged = pairs[:REVISED_PAIRS]
    split = pairs[REVISED_PAIRS:]
    old_codes = {code: code for code in codes} | {second: first for first, second in split}
    new_codes = {code: f"{code}n" for code in codes} | {second: f"{first}n" for first, second in merged}

    def book(names: Mapping[str, str]) -> Path:
        titles: dict[str, list[str]] = {}
        for code in codes:
            titles.setdefault(names[code], []).append(office.titles[code])
        return office.book({name: "; ".join(parts) for name, parts in titles.items()})

    old = office.trained(
        "old", recoded(office.train, old_codes), recoded(office.validation, old_codes), book(old_codes)
    )
    anew = office.trained(
        "anew", recoded(office.train, new_codes), recoded(office.validation, new_codes), book(new_codes)
    )
    table = office.file("table", [{"old": old_codes[code], "new": new_codes[code]} for code in codes])
    parts = [code for pair in split for code in pair]
    examples = [one for code in parts for one in [e for e in office.train if e["label"] == code][:EXAMPLES_OF_A_PART]]

    def measured(name: str, model: Path) -> Measurements:
        def among(chosen: list[tuple[str, str]]) -> float:
            rows = [one for one in office.test if any(one["label"] in pair for pair in chosen)]
            return top_1(model, recoded(rows, new_codes))

        overall = top_1(model, recoded(office.test, new_codes))
        return {"model": name, "top-1": overall, "of merged codes": among(merged), "of split codes": among(split)}

    flags = "--recode", table, "--label-file", book(new_codes)
    with_examples = "--train-file", office.file("parts", recoded(examples, new_codes))
    return [
        measured("recoded", office.updated(old, *flags)),
        measured(f"recoded, with {EXAMPLES_OF_A_PART} rows of each part", office.updated(old, *flags, *with_examples)),
        measured("trained anew", anew),
    ]


def explanations(office: Office, model: Path) -> Measurements:
    """Remove the word that counts most, or another at random, from texts of three words or more."""
    predictor = Predictor(model)
    draw = random.Random(0)
    texts = [text for text in texts_of(office.test) if len(set(text.split())) >= 3][:EXPLAINED_TEXTS]
    drops = []
    for text, answer in zip(texts, predictor.predict(texts, explain=True), strict=True):
        words = re.findall(r"[^\s,()/]+", text)
        if not answer["explanation"] or answer["explanation"][0] not in words:
            continue
        first = answer["explanation"][0]
        removed = first, draw.choice([word for word in words if word != first])
        shorter = [" ".join(word for word in words if word != one) for one in removed]
        best = answer["predictions"][0]
        scores = [
            sum(one["score"] for one in again["predictions"] if one["label"] == best["label"])
            for again in predictor.predict(shorter, top_k=predictor.model.config.num_labels)
        ]
        drops.append([best["score"], *scores])
    whole, without_first, without_other = np.array(drops).T
    return {
        "model": "ngrams" if predictor.model.ngrams is None else "default",
        "texts": len(drops),
        "mean score": float(whole.mean()),
        "without the first word named": float(without_first.mean()),
        "without another": float(without_other.mean()),
    }


def main() -> None:
    parts = {"corrections": corrections, "groups": groups, "revision": revision}
    arguments = parser(__doc__, data=True)
    arguments.add_argument("--parts", nargs="+", default=[*parts, "explanations"])
    arguments.add_argument("--split", default="test")
    arguments.add_argument("--models", type=Path, help="keep the models here, and do not train those that are there")
    arguments.add_argument("--explained", type=Path, nargs="*", default=[], help="further models whose words to check")
    args = arguments.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = args.models or Path(scratch)
        folder.mkdir(exist_ok=True)
        office = Office(args.data / "onet", folder, args.split)
        for part in args.parts:
            if part in parts:
                rows = parts[part](office)
            else:
                rows = [explanations(office, model) for model in (office.base(), *args.explained)]
            report(args, f"monthly-{part}", [next(iter(rows[0]))], rows)


if __name__ == "__main__":
    main()
