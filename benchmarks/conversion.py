"""Converting trained flat models, and adding labels to a trained tree."""

import copy
import pydoc_data.topics
import time
from typing import Any

import torch
import torch.nn.functional as F
import transformers as tf
from torch import Tensor

import hf_mixradix as mr
from hf_mixradix.heads.tree.growing import with_more_labels
from hf_mixradix.tasks.conversion import WINDOW
from hf_mixradix.tasks.generation import raw_logits

from .accuracy import BATCH_SIZE, EPOCHS, Runs
from .baselines import Flat, fit, top5
from .common import hit_rates, milliseconds, parser, report
from .features import load_features, read_rows


def head_speed_ups(head: Any, features: Tensor) -> dict[str, float]:
    ratios = {}
    for size in (1, 64):
        parts = features[: len(features) // size * size].split(size)
        calls = {"flat": lambda x: head.scorer.rows(x).argmax(1), "ours": lambda x: head.topk(x, 1)}
        times = milliseconds(
            {name: lambda i, f=call, x=parts: f(x[i % len(x)]) for name, call in calls.items()}, average=True
        )
        ratios[f"head x, batch {size}"] = times["flat"] / times["ours"]
    return ratios


def agreement(head: Any, features: Tensor) -> float:
    return 100 * float((head.topk(features, 1).labels == head.topk(features, 1, exact=True).labels).double().mean())


def generation_errors(head: Any, features: Tensor) -> dict[str, float]:
    """Compare the steps of `generate` that search with the original's: greedy, and sampling among the default 50."""
    exact = head.tree.rows(features)
    greedy, sampled = (torch.cat([raw_logits(head.tree, one, k) for one in features.split(1)]) for k in (1, 50))
    errors = {"greedy agreement": 100 * float((greedy.argmax(1) == exact.argmax(1)).double().mean())}
    kept = [part.where(part >= part.topk(50).values[:, -1:], -torch.inf) for part in (exact, sampled)]
    for temperature in (1, 2):
        distances = ((kept[0] / temperature).softmax(1) - (kept[1] / temperature).softmax(1)).abs().sum(1) / 2
        errors[f"mean total variation at {temperature}"] = float(distances.mean())
        errors[f"worst at {temperature}"] = float(distances.max())
    return errors


@torch.no_grad()
def language_model(args: Any) -> list[dict[str, Any]]:
    tokenizer, folder = tf.AutoTokenizer.from_pretrained(args.model), args.cache / args.model.replace("/", "--")
    flat = tf.AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32).to(args.device)
    articles = {
        split: [row["text"] for row in read_rows(args.data / f"wikitext2/{split}.jsonl.gz")]
        for split in ("train", "test")
    }
    row: dict[str, Any] = {"model": args.model}
    if not folder.exists():
        start = time.perf_counter()
        converted = mr.from_flat(flat, articles["train"][: args.articles], progress=False)
        row["calibration s"] = time.perf_counter() - start
        print(converted.conversion_report, row, flush=True)
        converted.save_pretrained(folder)
    converted = mr.MixedRadixForCausalLM.from_pretrained(folder).to(args.device)
    row |= {"beam": converted.head.beam_width, "screened": converted.head.scorer.screens}

    for name, texts in (("wikitext2", articles["test"]), ("Python's manual", pydoc_data.topics.topics.values())):
        windows = torch.cat([torch.tensor(tokenizer(text, verbose=False)["input_ids"]) for text in texts]).unfold(
            0, WINDOW, WINDOW
        )
        chosen = windows[:: len(windows) // args.windows][: args.windows].to(args.device)
        features = torch.cat([converted.encode({"input_ids": ids})[0].flatten(0, 1) for ids in chosen.split(16)])
        row[f"agreement, {name}"] = agreement(converted.head, features)
        row |= {f"{key}, {name}": value for key, value in generation_errors(converted.head, features[::8]).items()}
    prompt = tokenizer("The history of the city begins", return_tensors="pt").to(args.device)
    for name, sample in (("generate x", False), ("sampling x", True)):
        settings = {"max_new_tokens": 48, "min_new_tokens": 48, "do_sample": sample, "pad_token_id": 0, **prompt}
        calls = {"flat": flat.generate, "ours": converted.generate}
        times = milliseconds({key: lambda _, f=call, s=settings: f(**s) for key, call in calls.items()}, rounds=5)
        row |= {name: times["flat"] / times["ours"], f"{name[:-2]}, flat ms": times["flat"]}

    ids = torch.tensor([tokenizer(articles["test"][0])["input_ids"][:512]], device=args.device)
    return [row | head_speed_ups(converted.head, converted.encode({"input_ids": ids})[0][0])]


@torch.no_grad()
def classifier(args: Any) -> list[dict[str, Any]]:
    """Convert the tuned flat head of `benchmarks.accuracy`, calibrated on inputs that it was not trained on."""
    runs = Runs("geonames", load_features("geonames", args.data, args.cache, args.device), args.cache)
    with torch.enable_grad():
        flat = runs.best("flat")
    head = mr.MixedRadixClassificationHead(flat.linear.in_features, flat.linear.out_features, normalize=False)
    head.to(args.device).eval().adopt(flat.linear)
    unseen, test = (flat.state(runs.splits[split][0]) for split in ("validation", "test"))
    path = args.cache / "geonames-converted.pt"
    if not path.exists():
        head.place_labels(unseen[8192:], torch.zeros(len(unseen) - 8192, dtype=torch.long))
        head.settle_beam(unseen[:8192], agreement=0.995)
        torch.save(head.state_dict(), path)
    head.load_state_dict(torch.load(path))
    found = {"beam": head.beam_width, "screened": head.scorer.screens}
    return [{**found, "test agreement": agreement(head, test[:16384]), **head_speed_ups(head, test)}]


def added_labels(args: Any) -> list[dict[str, Any]]:
    """Train on nine tenths of icd10cm's labels, add the rest, and give a flat head the same new rows."""
    splits = load_features("icd10cm", args.data, args.cache, args.device)
    count = int(splits["train"][1].max()) + 1
    shuffled, old = torch.randperm(count).to(args.device), count - count // 10
    (features, labels), (test, answers) = ((x, shuffled[y]) for x, y in (splits["train"], splits["test"]))
    early, late = (features[labels < old], labels[labels < old]), (features[labels >= old], labels[labels >= old])
    ours = mr.MixedRadixClassificationHead(features.shape[1], old)
    fit(ours, *early, mr.head_learning_rate(ours), EPOCHS["icd10cm"], BATCH_SIZE)
    flat = fit(Flat(features.shape[1], old), *early, 0.004, EPOCHS["icd10cm"], BATCH_SIZE)
    grown, wider = with_more_labels(ours, *late, (late[1] - old).bincount(minlength=count - old)), copy.deepcopy(flat)
    with torch.no_grad():
        means = features.new_zeros(count - old, features.shape[1]).index_add_(0, late[1] - old, flat.state(late[0]))
        wider.linear.weight.data = torch.cat([flat.linear.weight, F.normalize(means)])
        wider.linear.bias.data = F.pad(flat.linear.bias, (0, count - old), value=float(flat.linear.bias.median()))

    def top1(head: Any, rows: Tensor, **options: Any) -> float:
        return hit_rates(top5(head, test[rows], **options)[1], answers[rows])["top1"]

    cases = [
        ("ours", ours, grown, {}),
        ("the same rows, all scored", ours, grown, {"exact": True}),
        ("flat", flat, wider, {}),
    ]
    return [
        {
            "head": name,
            "old labels, before": top1(before, answers < old, **options),
            "old labels, after": top1(after, answers < old, **options),
            "new labels": top1(after, answers >= old, **options),
        }
        for name, before, after, options in cases
    ]


def main() -> None:
    tables = {"language-model": language_model, "classifier": classifier, "added-labels": added_labels}
    arguments = parser(__doc__, data=True)
    arguments.add_argument("table", choices=list(tables))
    arguments.add_argument("--model", default="distilbert/distilgpt2")
    arguments.add_argument("--articles", type=int, default=60, help="of wikitext2, to calibrate on")
    arguments.add_argument("--windows", type=int, default=128, help=f"of {WINDOW} tokens, to measure agreement on")
    args = arguments.parse_args()
    torch.manual_seed(0)
    report(tables[args.table](args), args.output)


if __name__ == "__main__":
    main()
