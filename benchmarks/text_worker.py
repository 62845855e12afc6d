"""Trains, asks or times one text classifier for `benchmarks.text`: `python -m benchmarks.text_worker JOB RESULT`.

Each system imports its libraries when it is used, since PECOS, Omikuji and fastText have an environment of their own.
"""

import gzip
import json
import re
import resource
import subprocess
import sys
import tempfile
import time
import unicodedata
from collections.abc import Callable
from dataclasses import dataclass
from itertools import cycle, islice, pairwise
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    from scipy.sparse import csr_matrix

Predict = Callable[[list[str], int | None], list[list[str]]]
"""From raw texts, and a beam where the system has one, to each text's five likeliest label names, best first."""

STOCK_BATCH = 64
FILE_ROWS = 50_000
BULK = 1024
ACCENTS = re.compile("[\u0300-\u036f]")
PUNCTUATION = re.compile(r"[\W_]+")


def read_split(data: Path, split: str) -> tuple[list[str], list[list[str]]]:
    """Return a split's texts, and the list of each one's labels."""
    with gzip.open(data / f"{split}.jsonl.gz", "rt", encoding="utf-8") as lines:
        examples = [json.loads(line) for line in lines]
    texts = [example["text"] for example in examples]
    labels = [[row["label"]] if "label" in row else row.get("right", row.get("labels")) for row in examples]
    return texts, labels


def fold(text: str) -> str:
    """Fold case and accents and split words at punctuation, which neither PECOS nor fastText does for itself."""
    if not text.isascii():
        text = ACCENTS.sub("", unicodedata.normalize("NFKD", text))
    return PUNCTUATION.sub(" ", text.lower()).strip()


@dataclass
class System:
    """A classifier, whose `train` fills `folder` and whose `load` needs nothing else."""

    data: Path
    folder: Path
    settings: dict[str, Any]
    multi_label: bool
    threads: int

    def train(self) -> None:
        raise NotImplementedError

    def load(self) -> Predict:
        raise NotImplementedError

    def training_examples(self) -> tuple[list[str], list[list[int]]]:
        """Return the texts and their label ids, and save the labels' names with the model.

        The setting `stride` keeps one example in so many, and only their labels, which makes tuning quicker.
        """
        stride = self.settings.get("stride", 1)
        texts, labels = (column[::stride] for column in read_split(self.data, "train"))
        if self.multi_label:
            seen = {name for names in labels for name in names}
            for text, (name,) in zip(*read_split(self.data, "labels"), strict=True):
                if stride == 1 or name in seen:
                    texts.append(text)
                    labels.append([name])
        ids = {name: index for index, name in enumerate(sorted({name for names in labels for name in names}))}
        (self.folder / "labels.json").write_text(json.dumps(list(ids)))
        return texts, [sorted({ids[name] for name in names}) for names in labels]

    def names(self) -> list[str]:
        return json.loads((self.folder / "labels.json").read_text())

    def options(self, *leave_out: str) -> dict[str, Any]:
        return {name: value for name, value in self.settings.items() if name not in leave_out}


class OnTfidf(System):
    """A system on PECOS's vectoriser. `words` and `chars` list ranges of n-gram lengths, each normalised apart."""

    FEATURES = ("words", "chars", "min_df", "binary")

    def matrices(self) -> tuple["csr_matrix", "csr_matrix"]:
        """Fit and save the vectoriser, and return the sparse `[examples, features]` and `[examples, labels]`."""
        from pecos.utils.featurization.text.vectorizers import Tfidf
        from sklearn.preprocessing import MultiLabelBinarizer

        texts, labels = self.training_examples()
        texts = list(map(fold, texts))
        counting = {
            "min_df_cnt": self.settings["min_df"],
            "binary": self.settings.get("binary", False),
            "sublinear_tf": True,
        }
        families = [
            {"analyzer": analyzer, "ngram_range": lengths, **counting}
            for analyzer, name in (("word", "words"), ("char_wb", "chars"))
            for lengths in self.settings[name]
        ]
        vectoriser = Tfidf.train(texts, {"base_vect_configs": families, "threads": self.threads})
        vectoriser.save(str(self.folder / "tfidf"))
        targets = MultiLabelBinarizer(sparse_output=True).fit_transform(labels).astype(np.float32)
        return vectoriser.predict(texts, threads=self.threads), targets

    def vectoriser(self) -> Callable[[list[str]], "csr_matrix"]:
        from pecos.utils.featurization.text.vectorizers import Tfidf

        vectoriser = Tfidf.load(str(self.folder / "tfidf"))
        return lambda texts: vectoriser.predict(list(map(fold, texts)), threads=self.threads)


class Pecos(OnTfidf):
    def train(self) -> None:
        from pecos.xmc import Indexer, LabelEmbeddingFactory
        from pecos.xmc.xlinear.model import XLinearModel

        features, targets = self.matrices()
        options = {**self.options(*self.FEATURES), "threads": self.threads}
        tree = Indexer.gen(LabelEmbeddingFactory.create(targets, features, "pifa", threads=self.threads), **options)
        XLinearModel.train(features, targets, tree, **options).save(str(self.folder / "model"))

    def load(self) -> Predict:
        from pecos.xmc.xlinear.model import XLinearModel

        model = XLinearModel.load(str(self.folder / "model"), is_predict_only=True)
        vectorise = self.vectoriser()
        names = self.names()

        def predict(texts: list[str], beam: int | None) -> list[list[str]]:
            # Each text's entries come best first.
            found = model.predict(vectorise(texts), beam_size=beam, only_topk=5, threads=self.threads)
            labels = [names[label] for label in found.indices.tolist()]
            ends = found.indptr.tolist()
            return [labels[start:end] for start, end in pairwise(ends)]

        return predict


class Omikuji(OnTfidf):
    def train(self) -> None:
        import omikuji
        from sklearn.datasets import dump_svmlight_file

        features, targets = self.matrices()
        filled = features.getnnz(axis=1) > 0  # Its reader refuses an example with no features.
        features = features[filled]
        targets = targets[filled]
        options = omikuji.Model.default_hyper_param()
        for name, value in self.options(*self.FEATURES).items():
            setattr(options, name, value)
        with tempfile.NamedTemporaryFile() as file:
            file.write(f"{features.shape[0]} {features.shape[1]} {targets.shape[1]}\n".encode())
            dump_svmlight_file(features, targets, file, multilabel=True)
            file.flush()
            omikuji.Model.train_on_data(file.name, options, self.threads).save(str(self.folder / "model"))

    def load(self) -> Predict:
        import omikuji

        model = omikuji.Model.load(str(self.folder / "model"))
        vectorise = self.vectoriser()
        names = self.names()
        model.init_prediction_thread_pool(self.threads)
        model.densify_weights()

        def predict(texts: list[str], beam: int | None) -> list[list[str]]:
            features = vectorise(texts)
            pairs = list(zip(features.indices.tolist(), features.data.tolist(), strict=True))
            vectors = (pairs[start:end] for start, end in pairwise(features.indptr.tolist()))
            return [[names[label] for label, _ in model.predict(vector, beam, 5)] for vector in vectors]

        return predict


class FastText(System):
    """fastText, or with the setting `source` that folder's model after `quantize`."""

    def train(self) -> None:
        import fasttext

        texts, labels = self.training_examples()
        with tempfile.NamedTemporaryFile("w", encoding="utf-8") as file:
            file.writelines(f"__label__{label} {fold(text)}\n" for text, (label,) in zip(texts, labels, strict=True))
            file.flush()
            options = {"input": file.name, "thread": self.threads, "verbose": 0, **self.options("source")}
            if "source" in self.settings:
                model = fasttext.load_model(str(self.folder.parents[2] / self.settings["source"] / "model.bin"))
                model.quantize(**options)
            else:
                model = fasttext.train_supervised(**options)
        model.save_model(str(self.folder / "model.bin"))

    def load(self) -> Predict:
        import fasttext

        model = fasttext.load_model(str(self.folder / "model.bin"))
        names = {f"__label__{index}": name for index, name in enumerate(self.names())}

        def predict(texts: list[str], beam: int | None) -> list[list[str]]:
            answers, _ = model.predict(list(map(fold, texts)), 5)
            return [[names[label] for label in answer] for answer in answers]

        return predict


class Stock(System):
    def train(self) -> None:
        import torch
        import transformers as tf

        texts, labels = self.training_examples()
        names = self.names()
        tf.set_seed(0)
        backbone = self.settings["model"]
        model = tf.AutoModelForSequenceClassification.from_pretrained(backbone, id2label=dict(enumerate(names)))
        tokenizer = tf.AutoTokenizer.from_pretrained(backbone, model_max_length=256)
        tokens = tokenizer(texts, truncation=True)["input_ids"]
        examples = [{"input_ids": ids, "labels": label} for ids, (label,) in zip(tokens, labels, strict=True)]
        args = tf.TrainingArguments(
            str(self.folder),
            bf16=True,
            use_cpu=True,
            warmup_steps=0.05,
            train_sampling_strategy="group_by_length",
            save_strategy="no",
            disable_tqdm=True,
            **self.options("model", "head_learning_rate"),
        )
        head = {"params": model.classifier.parameters(), "lr": self.settings["head_learning_rate"]}
        optimizer = torch.optim.AdamW([{"params": model.base_model.parameters()}, head], args.learning_rate, fused=True)
        trainer = tf.Trainer(
            model, args, train_dataset=examples, processing_class=tokenizer, optimizers=(optimizer, None)
        )
        trainer.train()
        trainer.save_model()

    def load(self) -> Predict:
        import torch
        from transformers import AutoModelForSequenceClassification, AutoTokenizer

        model = AutoModelForSequenceClassification.from_pretrained(self.folder)
        tokenizer = AutoTokenizer.from_pretrained(self.folder)
        names = list(model.config.id2label.values())

        @torch.no_grad()
        def predict(texts: list[str], beam: int | None) -> list[list[str]]:
            by_length = sorted(range(len(texts)), key=lambda index: len(texts[index]))
            found = {}
            for start in range(0, len(texts), STOCK_BATCH):
                chosen = by_length[start : start + STOCK_BATCH]
                batch = tokenizer([texts[i] for i in chosen], padding=True, truncation=True, return_tensors="pt")
                found.update(zip(chosen, model(**batch).logits.topk(5).indices.tolist(), strict=True))
            return [[names[label] for label in found[index]] for index in range(len(texts))]

        return predict


class Ours(System):
    """`hf-mixradix train`, whose flags are the settings."""

    def train(self) -> None:
        files = {split: self.data / f"{split}.jsonl.gz" for split in ("train", "validation")}
        flags = {f"{split}-file": file for split, file in files.items() if file.exists()}
        if self.multi_label:
            flags["label-file"] = self.data / "labels.jsonl.gz"
        flags |= {"output-dir": self.folder, **self.settings}
        words = [f"--{name}" if value is True else f"--{name}={value}" for name, value in flags.items()]
        subprocess.run([sys.executable, "-m", "hf_mixradix", "train", *words], check=True)

    def load(self) -> Predict:
        from hf_mixradix import Predictor

        predictor = Predictor(self.folder)

        def predict(texts: list[str], beam: int | None) -> list[list[str]]:
            return [[one["label"] for one in answer["predictions"]] for answer in predictor.predict(texts)]

        return predict

    def file_to_file(self, texts: list[str]) -> float:
        """Return the microseconds a text of the `predict` command, with loading the model but not Python's imports."""
        from hf_mixradix.cli.main import main as command

        with tempfile.TemporaryDirectory() as folder:
            rows = Path(folder, "rows.jsonl")
            answers = Path(folder, "answers.jsonl")
            rows.write_text("".join(json.dumps({"text": text}) + "\n" for text in islice(cycle(texts), FILE_ROWS)))
            start = time.perf_counter()
            words = ["predict", self.folder, "--input-file", rows, "--output-file", answers]
            command(list(map(str, words)), standalone_mode=False)
            return 1e6 * (time.perf_counter() - start) / FILE_ROWS


def microseconds(predict: Predict, beam: int | None, texts: list[str], count: int, seconds: float = 1.5) -> float:
    """Return the mean time a text, in calls of `count` texts that move through the list."""
    calls = cycle(texts[start : start + count] for start in range(0, len(texts) - count + 1, count))
    predict(next(calls), beam)
    done = 0
    start = time.perf_counter()
    while (spent := time.perf_counter() - start) < seconds:
        done += len(predict(next(calls), beam))
    return 1e6 * spent / done


def times(system: System, texts: list[str], beam: int | None) -> dict[str, float]:
    predict = system.load()
    found = {
        "µs a text, in bulk": microseconds(predict, beam, texts, min(BULK, len(texts))),
        "µs for one text": microseconds(predict, beam, texts, 1),
    }
    if isinstance(system, Ours) and system.settings == {"model": "ngrams"}:
        found["µs a text, file to file"] = system.file_to_file(texts)
    return found


def main(task: str, kind: str, system: dict[str, Any], **details: Any) -> object:
    """Do the task `train`, `answer` or `time`, and return its result. `system` has the fields of a `System`."""
    classes = {cls.__name__: cls for cls in (Pecos, Omikuji, FastText, Stock, Ours)}
    paths = {name: Path(system[name]) for name in ("data", "folder")}
    chosen = classes[kind](**(system | paths))
    if task == "train":
        limit = details["limit"]
        if limit:
            resource.setrlimit(resource.RLIMIT_CPU, (limit, limit + 1))
        return chosen.train()
    texts, _ = read_split(chosen.data, details["split"])
    if task == "answer":
        predict = chosen.load()
        return [predict(texts[: details["count"]], beam) for beam in details["beams"]]
    return times(chosen, texts, details["beam"])


if __name__ == "__main__":
    # The libraries print on standard output, so the result goes into a file.
    Path(sys.argv[2]).write_text(json.dumps(main(**json.loads(sys.argv[1]))))
