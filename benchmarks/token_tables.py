"""What `compress` does to a pretrained token table, with its default settings and no held-out data.

`language` gives a language model's perplexity on texts of several kinds. `encoder` gives the test top-1 of a head that
was trained on a frozen backbone, and how far that backbone's features move on texts of other languages.
"""

import argparse
import copy
import math
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import AutoTokenizer, PreTrainedTokenizerBase

from hf_mixradix import (
    MixedRadixForCausalLM,
    MixedRadixForSequenceClassification,
    MixedRadixTrainer,
    MixedRadixTrainingArguments,
)
from hf_mixradix.fitting.dataset_encoder import DatasetEncoder
from hf_mixradix.tasks.base import MixedRadixModel

from .common import parser, percent, report
from .compression import at_most
from .features import first_of_each_label, labels_of, read_examples, texts_of
from .results import Measurements

MODELS = {"language": "distilbert/distilgpt2", "encoder": "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"}
WINDOW = 128
WINDOWS = {"wikitext2": 64, "banking77": 24, "melo_de": 24}
"""How many windows of each set's test texts are scored."""
GENERATED_TOKENS = 32
TRAINING_EXAMPLES_PER_LABEL = 30
EPOCHS = 10
OTHER_LANGUAGES = {"melo_de": "cosine on melo_de, %", "melo_pl": "cosine on melo_pl, %"}
OTHER_TEXTS = 400


def file_megabytes(model: MixedRadixModel) -> float:
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        return Path(folder, "model.safetensors").stat().st_size / 1e6


def with_compressed(model: MixedRadixModel, bits: float | None) -> Iterator[tuple[MixedRadixModel, Measurements]]:
    """Yield the model and then a compressed copy, each with its size."""
    yield model, {"model": "original", "MB": file_megabytes(model)}
    small = copy.deepcopy(model)
    start = time.process_time()
    print(repr(small.compress(bits=bits)))
    seconds = time.process_time() - start
    yield small, {"model": "compressed", "MB": file_megabytes(small), "CPU s to compress": seconds}


def windows_of(tokenizer: PreTrainedTokenizerBase, texts: list[str], count: int) -> Tensor:
    """Return `[count, WINDOW]` token ids, evenly spaced through the joined texts."""
    ids = torch.tensor(tokenizer("\n".join(texts), verbose=False)["input_ids"])
    windows = ids.unfold(0, WINDOW, WINDOW)
    return windows[torch.linspace(0, len(windows) - 1, count).long()]


def generation_milliseconds(model: MixedRadixModel, prompt: Tensor) -> float:
    options = {"attention_mask": torch.ones_like(prompt), "do_sample": False, "pad_token_id": 0}
    model.generate(prompt, max_new_tokens=2, **options)
    start = time.process_time()
    model.generate(prompt, min_new_tokens=GENERATED_TOKENS, max_new_tokens=GENERATED_TOKENS, **options)
    return 1000 * (time.process_time() - start) / GENERATED_TOKENS


@torch.no_grad()
def language(args: argparse.Namespace) -> Iterator[Measurements]:
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    texts = {
        name: windows_of(tokenizer, texts_of(read_examples(args.data / name, "test")), count).to(args.device)
        for name, count in WINDOWS.items()
    }
    original = MixedRadixForCausalLM.from_pretrained(args.model).to(args.device)
    original_perplexities: dict[str, float] = {}
    for model, row in with_compressed(original, args.bits):
        row["CPU ms a generated token"] = generation_milliseconds(model, texts["wikitext2"][:1, :1])
        for name, windows in texts.items():
            losses = [float(model(batch, labels=batch).loss) for batch in windows.split(4)]
            perplexity = math.exp(sum(losses) / len(losses))
            before = original_perplexities.setdefault(name, perplexity)
            rise = {} if model is original else {"rise, %": 100 * (perplexity / before - 1)}
            yield {"data": name, **row, "perplexity": perplexity, **rise}


def encoder(args: argparse.Namespace) -> Iterator[Measurements]:
    tokenizer = AutoTokenizer.from_pretrained(args.model)

    def tokenized(texts: list[str]) -> list[dict[str, object]]:
        return [{"input_ids": ids} for ids in tokenizer(texts, truncation=True, max_length=WINDOW)["input_ids"]]

    train = list(first_of_each_label(read_examples(args.data / args.set, "train"), TRAINING_EXAMPLES_PER_LABEL))
    names = sorted(set(labels_of(train)))
    original = MixedRadixForSequenceClassification.from_pretrained(args.model, label_names=names).to(args.device)
    labelled = [row | {"labels": name} for row, name in zip(tokenized(texts_of(train)), labels_of(train), strict=True)]
    features = original.precompute_features(labelled, batch_size=128, progress=False)
    with tempfile.TemporaryDirectory() as folder:
        quiet = {"save_strategy": "no", "report_to": "none", "disable_tqdm": True, "use_cpu": args.device.type == "cpu"}
        arguments = MixedRadixTrainingArguments(
            folder, num_train_epochs=EPOCHS, per_device_train_batch_size=64, **quiet
        )
        MixedRadixTrainer(original, arguments, train_dataset=features).train()

    test = read_examples(args.data / args.set, "test")
    labels = torch.tensor([names.index(name) for name in labels_of(test)])
    original_features: dict[str, Tensor] = {}
    for model, row in with_compressed(original.eval(), args.bits):
        reader = DatasetEncoder(model, batch_size=128, progress=False)
        top = model.head.topk(reader.features(tokenized(texts_of(test)))[0].to(args.device)).labels
        row["top-1"] = percent(top[:, 0].cpu() == labels)
        for name, column in OTHER_LANGUAGES.items():
            texts = texts_of(read_examples(args.data / name, "test"))
            found, _ = reader.features(tokenized(texts[at_most(OTHER_TEXTS, len(texts))]))
            cosines = F.cosine_similarity(found, original_features.setdefault(name, found))
            row[column] = 100 * float(cosines.mean())
        yield {"data": args.set, **row}


def main() -> None:
    tables = {"language": language, "encoder": encoder}
    arguments = parser(__doc__, data=True)
    arguments.add_argument("table", choices=tables)
    arguments.add_argument("--model", help="the default suits the table")
    arguments.add_argument("--set", default="banking77", help="what the encoder's head learns")
    arguments.add_argument("--bits", type=float)
    args = arguments.parse_args()
    if args.model is None:
        args.model = MODELS[args.table]
    run = {"backbone": args.model.rpartition("/")[2], "size": "default" if args.bits is None else f"bits={args.bits:g}"}
    rows = [run | row for row in tables[args.table](args)]
    key = [column for column in ("backbone", "size", "data", "model") if column in rows[0]]
    report(args, f"token_tables-{args.table}", key, rows)


if __name__ == "__main__":
    main()
