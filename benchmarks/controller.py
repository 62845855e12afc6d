"""Next stick position in recorded games: log-loss, size, training time and sampling time beside flat and x, y heads."""

import math
import time
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from examples.imitate_controller import BATCH_SIZE, STICK, WIDTH, Frames, Policy, log_loss, read_frames, train
from hf_mixradix import MixedRadixClassificationHead

from .angles import Plain
from .common import milliseconds, parser, report

POSITIONS = math.prod(STICK.shape)
HEADS: dict[str, Callable[[], Any]] = {
    "default": lambda: MixedRadixClassificationHead(WIDTH, **STICK.head_options),
    "independent x, y": lambda: MixedRadixClassificationHead(
        WIDTH, label_shape=STICK.shape, kind="independent", radices=STICK.shape
    ),
    "flat": lambda: Plain(WIDTH, POSITIONS),
}


def repeat_last(training: Frames, test: Frames) -> float:
    """Return the log-loss of repeating the last position, and otherwise drawing one by its frequency."""
    repeated = training.previous == training.labels
    counts = training.labels[~repeated].bincount(minlength=POSITIONS) + 0.1
    share = repeated.float().mean()
    return float(
        -(share * (test.previous == test.labels) + (1 - share) * (counts / counts.sum())[test.labels]).log().mean()
    )


def sampler(head: Any, features: Tensor) -> Callable[[int], Tensor]:
    if isinstance(head, Plain):
        return lambda _: torch.multinomial(nn.Linear.forward(head, features).softmax(-1), 1)
    return lambda _: head.distribution(features).sample()


def main() -> None:
    arguments = parser(__doc__, data=True)
    arguments.add_argument("--epochs", type=int, default=5)
    arguments.add_argument(
        "--rates", type=float, nargs="+", default=[0.001, 0.003, 0.01, 0.03, 0.1], help="tried on validation"
    )
    arguments.add_argument("--heads", nargs="+", default=list(HEADS), choices=list(HEADS))
    args = arguments.parse_args()
    training, validation, test = (
        read_frames(args.data / f"melee/{name}.parquet") for name in ("train", "validation", "test")
    )
    rows, policies = [], {}
    for name in args.heads:
        tried = []
        for rate in args.rates:
            torch.manual_seed(0)
            policy, path = Policy(HEADS[name]()), args.cache / f"melee-{name}-{rate}-{args.epochs}.pt"
            if not path.exists():
                train(policy, training, args.epochs, rate)
                torch.save((policy.state_dict(), log_loss(policy, validation), log_loss(policy, test)), path)
            state, *losses = torch.load(path)
            policy.load_state_dict(state)
            tried.append((*losses, rate, policy.eval()))
            print(f"{name}, rate {rate}: validation {losses[0]:.3f}", flush=True)
        _, loss, rate, policies[name] = min(tried, key=lambda run: run[0])
        size = sum(parameter.numel() for parameter in policies[name].head.parameters())
        rows.append({"head": name, "rate": rate, "test log-loss": loss, "parameters": size})

    with torch.no_grad():
        features = {name: policy(test.states[:1], test.previous[:1]) for name, policy in policies.items()}
        sampling = milliseconds({name: sampler(policy.head, features[name]) for name, policy in policies.items()})
    steps = Frames(*(column[: 60 * BATCH_SIZE] for column in training))
    for row in rows:
        policy, start = policies[row["head"]].train(), time.perf_counter()
        train(policy, steps, 1, 1e-3)
        row |= {"step ms": (time.perf_counter() - start) * 1000 / 60, "sampling ms": sampling[row["head"]]}
    report([*rows, {"head": "repeat last", "test log-loss": repeat_last(training, test)}], args.output)


if __name__ == "__main__":
    main()
