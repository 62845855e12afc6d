"""Top-5 search on trained heads, beside the quickest flat layout of the same rows, with what the search loses.

The flat head is handed our queries ready made and is spared the softmax. `--sets` takes data sets, and label counts
for synthetic ones. Heads are settled as the Trainer does it.
*Unlike* inputs are another data set's texts, or for synthetic labels pure noise.
"""

import copy
import time
from typing import Any

import torch
from torch import Tensor, nn

from hf_mixradix import MixedRadixClassificationHead
from hf_mixradix.training.placement import LEAST_BEAM

from .accuracy import Runs
from .baselines import in_onednn, top5
from .common import hit_rates, milliseconds, parser, report
from .features import load_features
from .synthetic import Labels

TEST_ROWS = 8192
UNLIKE_ROWS = 2048
STEPS = 500


def trained_head(name: str, args: Any) -> tuple[MixedRadixClassificationHead, Tensor, Tensor, Tensor]:
    """Return a settled head, test features and their labels, and unlike features."""
    if not name.isdigit():
        splits, other = (load_features(each, args.data, args.cache, args.device) for each in (name, args.unlike))
        features, labels = (part[:TEST_ROWS].clone() for part in splits["test"])
        return (
            Runs(name, splits, args.cache).best("ours"),
            features,
            labels,
            other["test"][0][:UNLIKE_ROWS].clone(),
        )
    data, path = Labels(int(name), args.hidden, args.device), args.cache / f"synthetic-{name}-{args.hidden}.pt"
    features, labels = data.draw(UNLIKE_ROWS)
    if not path.exists():
        start, head = time.perf_counter(), data.placed_head()
        print(f"{name} labels: placed in {time.perf_counter() - start:.0f} s", flush=True)
        torch.save(data.train(head, STEPS).state_dict(), path)
    head = MixedRadixClassificationHead(args.hidden, data.count)
    head.load_state_dict(torch.load(path))
    head.settle_beam(data.draw(1024)[0], least=LEAST_BEAM)
    return head.eval(), features, labels, torch.randn_like(features[:512])


@torch.no_grad()
def small_head(count: int, hidden: int) -> dict[str, Any]:
    """Time a head that scores every label, which takes as long with any weights, beside `nn.Linear` and a softmax."""
    head, flat, row = MixedRadixClassificationHead(hidden, count).eval(), nn.Linear(hidden, count), {"labels": count}
    for size in (1, 64):
        x = torch.randn(size, hidden)
        calls = {"ours": lambda _, x=x: head.topk(x, 5), "flat": lambda _, x=x: flat(x).log_softmax(1).topk(5)}
        times = milliseconds(calls, 0.2)
        row |= {f"ms, {size}": times["ours"], f"x flat, {size}": times["flat"] / times["ours"]}
    return row


@torch.no_grad()
def measure(head: MixedRadixClassificationHead, features: Tensor, labels: Tensor, unlike: Tensor) -> dict[str, Any]:
    (probabilities, found), (exact_probabilities, exact) = top5(head, features), top5(head, features, exact=True)
    row = hit_rates(found, labels) | {f"exact {name}": value for name, value in hit_rates(exact, labels).items()}
    own = torch.where(exact == found[:, :1], exact_probabilities, 0).sum(1)
    row |= {
        "agreement": hit_rates(found, exact[:, 0])["top1"],
        "probability error": float((probabilities[:, 0] - own).abs().mean()),
    }
    row["agreement, unlike"] = hit_rates(top5(head, unlike)[1], top5(head, unlike, exact=True)[1][:, 0])["top1"]

    unsettled = copy.deepcopy(head)
    unsettled.scorer.search.haste = 0
    row["agreement, unsettled"] = hit_rates(top5(unsettled, features)[1], exact[:, 0])["top1"]

    flat = nn.Linear(head.plan.width, head.num_labels, device="meta")
    flat.load_state_dict(head.scorer.rows.state_dict(), assign=True)
    columns, packed = flat.weight.T.contiguous(), in_onednn(flat)
    queries = 20 * nn.functional.normalize((features - head.scorer.centre) @ head.scorer.projection.T)
    for size in (1, 64):
        cases = {
            "ours": (lambda x: head.topk(x, 5), features),
            "unsettled": (lambda x: unsettled.topk(x, 5), features),
            "unlike": (lambda x: head.topk(x, 5), unlike),
            "plain": (lambda x: flat(x).topk(5), queries),
            "columns": (lambda x: torch.addmm(flat.bias, x, columns).topk(5), queries),
            "oneDNN": (lambda x: packed(x).topk(5), queries),
        }
        calls = {name: lambda i, f=f, x=x.split(size): f(x[i % len(x)]) for name, (f, x) in cases.items()}  # noqa: B008
        times = milliseconds(calls, 0.6, average=True)
        best = min(times[name] for name in ("plain", "columns", "oneDNN"))
        row |= {f"ms, {size}": times["ours"], f"unsettled ms, {size}": times["unsettled"]}
        row |= {f"x plain, {size}": times["plain"] / times["ours"]}
        row |= {f"x best flat, {size}": best / times["ours"], f"unlike x, {size}": best / times["unlike"]}
    return row


def main() -> None:
    arguments = parser(__doc__, data=True)
    arguments.add_argument("--sets", nargs="+", default=["icd10cm", "geonames", "100000", "1000000"])
    arguments.add_argument("--unlike", default="onet")
    arguments.add_argument("--hidden", type=int, default=384)
    arguments.add_argument("--small", type=int, nargs="+", help="time heads of these few labels instead")
    args = arguments.parse_args()
    torch.manual_seed(0)
    if args.small:
        return report([small_head(count, args.hidden) for count in args.small], args.output)
    return report([{"data": name, **measure(*trained_head(name, args))} for name in args.sets], args.output)


if __name__ == "__main__":
    main()
