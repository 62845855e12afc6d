"""Converting trained flat models, and adding labels to a trained tree."""

import argparse
import copy
import pydoc_data.topics
import time
from collections.abc import Iterable

import torch
import torch.nn.functional as F
import transformers as tf
from torch import Tensor, nn

import hf_mixradix as mr
from hf_mixradix.heads.tree.growing import with_more_labels
from hf_mixradix.tasks.calibration_inputs import WINDOW
from hf_mixradix.tasks.generation import raw_logits

from .accuracy import BATCH_SIZE, EPOCHS, FIRST_PEER_RATE, TrainedHeads
from .baselines import Flat, class_directions, top5, train_head
from .common import cycling, hit_rates, milliseconds, parser, percent, report
from .features import load_features, read_examples, texts_of
from .results import Measurements

DEFAULT_TOP_K = 50
GENERATED_TOKENS = 48
SETTLING_EXAMPLES = 8192
TEST_EXAMPLES = 16_384


def search_settings(head: mr.MixedRadixClassificationHead) -> Measurements:
    return {"beam width": head.beam_width, "search": "full scan" if head.tree.uses_full_scan else "adaptive"}


def head_speed_up(head: mr.MixedRadixClassificationHead, features: Tensor, batch_size: int) -> float:
    calls = {
        "flat": cycling(lambda batch: head.tree.rows(batch).argmax(1), features, batch_size),
        "ours": cycling(lambda batch: head.topk(batch, 1), features, batch_size),
    }
    times = milliseconds(calls, average=True)
    return times["flat"] / times["ours"]


def head_speed_ups(head: mr.MixedRadixClassificationHead, features: Tensor) -> dict[str, float]:
    return {
        "the head at batch 1, times as fast": head_speed_up(head, features, 1),
        "the head at batch 64, times as fast": head_speed_up(head, features, 64),
    }


def agreement(head: mr.MixedRadixClassificationHead, features: Tensor) -> float:
    return percent(head.topk(features, 1).labels == head.topk(features, 1, exact=True).labels)


def generation_logits(head: mr.MixedRadixClassificationHead, features: Tensor, k: int) -> Tensor:
    """Return the `[n, vocabulary]` logits that `generate` works with when only the best `k` decide."""
    return torch.cat([raw_logits(head.tree, position, k) for position in features.split(1)])


def top_k_probabilities(logits: Tensor, temperature: float) -> Tensor:
    lowest_kept = logits.topk(DEFAULT_TOP_K).values[:, -1:]
    return (logits.where(logits >= lowest_kept, -torch.inf) / temperature).softmax(1)


def generation_errors(head: mr.MixedRadixClassificationHead, features: Tensor) -> dict[str, float]:
    """Compare the steps of `generate` that search with the original's: greedy, and sampling at two temperatures."""
    exact = head.tree.rows(features)
    greedy = generation_logits(head, features, 1)
    sampled = generation_logits(head, features, DEFAULT_TOP_K)
    gaps = [top_k_probabilities(exact, heat) - top_k_probabilities(sampled, heat) for heat in (1, 2)]
    total_variations = torch.cat(gaps).abs().sum(1) / 2
    return {
        "greedy agreement, %": percent(greedy.argmax(1) == exact.argmax(1)),
        "mean total variation": float(total_variations.mean()),
        "worst total variation": float(total_variations.max()),
    }


def window_features(
    model: mr.MixedRadixForCausalLM, tokenizer: tf.PreTrainedTokenizerBase, texts: Iterable[str], count: int
) -> Tensor:
    """Return `[count * WINDOW, hidden]` features of windows that are evenly spaced through the texts."""
    tokens = torch.cat([torch.tensor(tokenizer(text, verbose=False)["input_ids"]) for text in texts])
    windows = tokens.unfold(0, WINDOW, WINDOW)
    chosen = windows[:: len(windows) // count][:count].to(model.device)
    return torch.cat([model.encode({"input_ids": ids})[0].flatten(0, 1) for ids in chosen.split(16)])


def generation_speed_up(
    flat: tf.PreTrainedModel, converted: mr.MixedRadixForCausalLM, prompt: tf.BatchEncoding, do_sample: bool
) -> float:
    lengths = {"min_new_tokens": GENERATED_TOKENS, "max_new_tokens": GENERATED_TOKENS}
    settings = {**prompt, **lengths, "do_sample": do_sample, "pad_token_id": 0}
    calls = {"flat": lambda _: flat.generate(**settings), "ours": lambda _: converted.generate(**settings)}
    times = milliseconds(calls, rounds=5)
    return times["flat"] / times["ours"]


@torch.no_grad()
def language_model(args: argparse.Namespace) -> list[Measurements]:
    tokenizer = tf.AutoTokenizer.from_pretrained(args.model)
    flat = tf.AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32).to(args.device)
    row: Measurements = {"model": args.model}
    folder = args.cache / args.model.replace("/", "--")
    if not folder.exists():
        articles = texts_of(read_examples(args.data / "wikitext2", "train"))[: args.articles]
        start = time.perf_counter()
        converted = mr.from_flat(flat, articles, progress=False)
        row["conversion, minutes"] = (time.perf_counter() - start) / 60
        print(converted.conversion_report, row, flush=True)
        converted.save_pretrained(folder)
    converted = mr.MixedRadixForCausalLM.from_pretrained(folder).to(args.device)
    row |= search_settings(converted.head)

    test_articles = texts_of(read_examples(args.data / "wikitext2", "test"))
    wikitext = window_features(converted, tokenizer, test_articles, args.windows)
    manual = window_features(converted, tokenizer, pydoc_data.topics.topics.values(), args.windows)
    row["agreement on wikitext2, %"] = agreement(converted.head, wikitext)
    row["agreement on Python's manual, %"] = agreement(converted.head, manual)
    row |= generation_errors(converted.head, torch.cat([wikitext[::8], manual[::8]]))

    prompt = tokenizer("The history of the city begins", return_tensors="pt").to(args.device)
    row["greedy generate, times as fast"] = generation_speed_up(flat, converted, prompt, do_sample=False)
    row["sampled generate, times as fast"] = generation_speed_up(flat, converted, prompt, do_sample=True)
    first_article = torch.tensor([tokenizer(test_articles[0])["input_ids"][:512]], device=args.device)
    features = converted.encode({"input_ids": first_article})[0][0]
    return [row | head_speed_ups(converted.head, features)]


@torch.no_grad()
def classifier(args: argparse.Namespace) -> list[Measurements]:
    """Convert the tuned flat head of `benchmarks.accuracy`, calibrated on inputs that it was not trained on."""
    heads = TrainedHeads("geonames", args)
    with torch.enable_grad():
        flat = heads.best("flat")
    head = mr.MixedRadixClassificationHead(flat.linear.in_features, flat.linear.out_features, normalize=False)
    head.to(args.device).eval().adopt(flat.linear)
    held_out = flat.queries(heads.splits["validation"][0])
    path = args.cache / "geonames-converted.pt"
    if not path.exists():
        for_placement = held_out[SETTLING_EXAMPLES:]
        head.place_labels(for_placement, torch.zeros(len(for_placement), dtype=torch.long))
        torch.save(head.state_dict(), path)
    head.load_state_dict(torch.load(path))
    head.settle_beam(held_out[:SETTLING_EXAMPLES], agreement=0.995)
    test = flat.queries(heads.splits["test"][0])
    row = {"data": "geonames", **search_settings(head), "agreement, %": agreement(head, test[:TEST_EXAMPLES])}
    return [row | head_speed_ups(head, test)]


@torch.no_grad()
def flat_with_more_labels(flat: Flat, features: Tensor, labels: Tensor, num_labels: int) -> Flat:
    """Return a copy with `num_labels`, whose new rows are the class means of these examples."""
    old_count = flat.linear.out_features
    new_rows = class_directions(flat.queries(features), labels - old_count, num_labels - old_count)
    wider = copy.deepcopy(flat)
    wider.linear.weight.data = torch.cat([flat.linear.weight, new_rows])
    wider.linear.bias.data = F.pad(flat.linear.bias, (0, len(new_rows)), value=float(flat.linear.bias.median()))
    return wider


def added_labels(args: argparse.Namespace) -> list[Measurements]:
    """Train on nine tenths of icd10cm's labels, add the rest, and give a flat head the same new rows."""
    splits = load_features("icd10cm", args.data, args.cache, args.device)
    features, labels = splits["train"]
    test_features, test_labels = splits["test"]
    num_labels = int(labels.max()) + 1
    old_count = num_labels - num_labels // 10
    shuffled = torch.randperm(num_labels).to(args.device)
    labels = shuffled[labels]
    test_labels = shuffled[test_labels]
    is_old = labels < old_count

    def train_on_old_labels(head: nn.Module, rate: float) -> None:
        head.to(args.device).place_labels(features[is_old], labels[is_old])
        train_head(head, features[is_old], labels[is_old], rate, EPOCHS["icd10cm"], BATCH_SIZE)

    ours = mr.MixedRadixClassificationHead(features.shape[1], old_count)
    train_on_old_labels(ours, mr.head_learning_rate(ours))
    flat = Flat(features.shape[1], old_count)
    train_on_old_labels(flat, FIRST_PEER_RATE)
    new_counts = (labels[~is_old] - old_count).bincount(minlength=num_labels - old_count)
    grown = with_more_labels(ours, features[~is_old], labels[~is_old], new_counts)
    wider = flat_with_more_labels(flat, features[~is_old], labels[~is_old], num_labels)

    def measure(name: str, before: nn.Module, after: nn.Module, **options: bool) -> Measurements:
        def top_1(head: nn.Module, chosen: Tensor) -> float:
            _, predicted = top5(head, test_features[chosen], **options)
            return hit_rates(predicted, test_labels[chosen])["top-1"]

        return {
            "head": name,
            "old labels, before": top_1(before, test_labels < old_count),
            "old labels, after": top_1(after, test_labels < old_count),
            "new labels": top_1(after, test_labels >= old_count),
        }

    return [
        measure("ours", ours, grown),
        measure("ours, with every label scored", ours, grown, exact=True),
        measure("flat", flat, wider),
    ]


def main() -> None:
    tables = {
        "language-model": (language_model, ["model"]),
        "classifier": (classifier, ["data"]),
        "added-labels": (added_labels, ["head"]),
    }
    arguments = parser(__doc__, data=True)
    arguments.add_argument("table", choices=list(tables))
    arguments.add_argument("--model", default="distilbert/distilgpt2")
    arguments.add_argument("--articles", type=int, default=60, help="of wikitext2, to calibrate on")
    arguments.add_argument("--windows", type=int, default=128, help=f"of {WINDOW} tokens, to measure agreement on")
    args = arguments.parse_args()
    torch.manual_seed(0)
    measure, key = tables[args.table]
    report(args, f"conversion-{args.table}", key, measure(args))


if __name__ == "__main__":
    main()
