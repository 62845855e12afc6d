"""Next stick position in recorded games: log-loss, size, training time and sampling time beside flat and x, y heads."""

import argparse
import math
import time
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import nn

from examples.imitate_controller import BATCH_SIZE, STICK, WIDTH, Frames, Policy, log_loss, read_frames, train
from hf_mixradix import MixedRadixClassificationHead

from .angles import Plain
from .common import TimedCall, milliseconds, parameter_count, parser, report
from .features import SPLITS

POSITIONS = math.prod(STICK.shape)
TIMED_STEPS = 60
PSEUDO_COUNT = 0.1
HEADS: dict[str, Callable[[], nn.Module]] = {
    "default": lambda: MixedRadixClassificationHead(WIDTH, **STICK.head_options),
    "flat": lambda: Plain(WIDTH, POSITIONS),
    "independent x and y": lambda: MixedRadixClassificationHead(
        WIDTH, label_shape=STICK.shape, kind="independent", radices=STICK.shape
    ),
}


class Trial(NamedTuple):
    policy: Policy
    rate: float
    validation_loss: float
    test_loss: float


def run_trial(name: str, rate: float, frames: dict[str, Frames], args: argparse.Namespace) -> Trial:
    """Train a policy, or find it in the cache."""
    torch.manual_seed(0)
    policy = Policy(HEADS[name]())
    path = args.cache / f"melee-{name}-{rate}-{args.epochs}.pt"
    if not path.exists():
        train(policy, frames["train"], args.epochs, rate)
        losses = [log_loss(policy, frames[split]) for split in ("validation", "test")]
        args.cache.mkdir(parents=True, exist_ok=True)
        torch.save((policy.state_dict(), *losses), path)
    state, validation_loss, test_loss = torch.load(path)
    policy.load_state_dict(state)
    print(f"{name}, rate {rate}: validation {validation_loss:.3f}", flush=True)
    return Trial(policy.eval(), rate, validation_loss, test_loss)


def repeat_last_loss(training: Frames, test: Frames) -> float:
    """Return the log-loss of repeating the last position, and otherwise drawing one by its frequency."""
    repeated = training.previous == training.labels
    repeat_share = repeated.float().mean()
    counts = training.labels[~repeated].bincount(minlength=POSITIONS) + PSEUDO_COUNT
    frequencies = counts / counts.sum()
    test_repeated = (test.previous == test.labels).float()
    probabilities = repeat_share * test_repeated + (1 - repeat_share) * frequencies[test.labels]
    return float(-probabilities.log().mean())


@torch.no_grad()
def sampler(policy: Policy, test: Frames) -> TimedCall:
    features = policy(test.states[:1], test.previous[:1])
    head = policy.head
    if isinstance(head, Plain):
        return lambda _: head.sample(features)
    return lambda _: head.distribution(features).sample()


def step_milliseconds(policy: Policy, training: Frames) -> float:
    frames = Frames(*(column[: TIMED_STEPS * BATCH_SIZE] for column in training))
    start = time.perf_counter()
    train(policy.train(), frames, 1, 1e-3)
    return 1000 * (time.perf_counter() - start) / TIMED_STEPS


def main() -> None:
    arguments = parser(__doc__, data=True)
    arguments.add_argument("--epochs", type=int, default=5)
    arguments.add_argument(
        "--rates", type=float, nargs="+", default=[0.001, 0.003, 0.01, 0.03, 0.1], help="tried on validation"
    )
    arguments.add_argument("--heads", nargs="+", default=list(HEADS), choices=list(HEADS))
    args = arguments.parse_args()
    frames = {split: read_frames(args.data / f"melee/{split}.parquet") for split in SPLITS}

    best = {}
    for name in args.heads:
        trials = [run_trial(name, rate, frames, args) for rate in args.rates]
        best[name] = min(trials, key=lambda trial: trial.validation_loss)
    with torch.no_grad():
        sampling = milliseconds({name: sampler(trial.policy, frames["test"]) for name, trial in best.items()})

    rows = [
        {
            "head": name,
            "rate": trial.rate,
            "test log-loss, nats": trial.test_loss,
            "parameters": parameter_count(trial.policy.head),
            "ms a step": step_milliseconds(trial.policy, frames["train"]),
            "ms a sample": sampling[name],
        }
        for name, trial in best.items()
    ]
    baseline = repeat_last_loss(frames["train"], frames["test"])
    rows.append({"head": "repeating the last position", "test log-loss, nats": baseline})
    report(args, "controller", ["head"], rows)


if __name__ == "__main__":
    main()
