"""Trains RecTools's SASRec with a sampled softmax on one thread, and prints its learning curve as JSON lines.

Run it as a script, in an environment that has `rectools[torch]`, which needs an older NumPy than ours. A user's last
item is the test target and the one before it the validation target. Neither is trained on, unless `--refit` adds the
validation item. All items are ranked but for the user's earlier ones. The CPU seconds leave out imports, reading the
file and evaluation.
"""

import argparse
import gzip
import json
import time
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import torch

if TYPE_CHECKING:
    from pytorch_lightning import LightningModule, Trainer
    from rectools.dataset import Dataset
    from rectools.models import SASRecModel

TOP_K = 10
TARGET_POSITIONS = {"validation": -2, "test": -1}


def read_sequences(path: Path) -> list[list[int]]:
    with gzip.open(path, "rt", encoding="utf-8") as lines:
        return [json.loads(line)["items"] for line in lines]


def as_dataset(histories: list[list[int]]) -> "Dataset":
    """Return the histories as interactions, with a history's index as the user and an item's position as the time."""
    import pandas as pd
    from rectools import Columns
    from rectools.dataset import Dataset

    events = [(user, item, position) for user, items in enumerate(histories) for position, item in enumerate(items)]
    interactions = pd.DataFrame(events, columns=[Columns.User, Columns.Item, Columns.Datetime])
    interactions[Columns.Weight] = 1.0
    return Dataset.construct(interactions)


class Split:
    """Each user's item at `position`, to be predicted from the items before it."""

    def __init__(self, sequences: list[list[int]], position: int) -> None:
        self.histories = as_dataset([items[:position] for items in sequences])
        self.targets = np.array([items[position] for items in sequences])

    def evaluate(self, model: "SASRecModel") -> dict[str, float]:
        """Return the means over all users. A target that the model never saw in training is a miss."""
        from rectools import Columns

        users = np.arange(len(self.targets))
        found = model.recommend(users, self.histories, TOP_K, filter_viewed=True, on_unsupported_targets="ignore")
        is_hit = found[Columns.Item] == self.targets[found[Columns.User]]
        ranks = found[Columns.Rank][is_hit].to_numpy()
        gains = 1 / np.log2(ranks + 1)
        return {f"Recall@{TOP_K}": len(ranks) / len(users), f"NDCG@{TOP_K}": gains.sum() / len(users)}


def make_model(args: argparse.Namespace, trainer: "Trainer") -> "SASRecModel":
    from rectools.models import SASRecModel
    from rectools.models.nn.transformers.ligr import LiGRLayers

    options: dict[str, object] = {}
    if args.layer_type == "ligr":
        options["transformer_layers_type"] = LiGRLayers
        options["transformer_layers_kwargs"] = {"ff_factors_multiplier": args.feed_forward_ratio}
    if args.temperature:
        options["similarity_module_kwargs"] = {"distance": "cosine"}
        options["lightning_module_kwargs"] = {"logits_t": args.temperature}
    return SASRecModel(
        n_factors=args.width,
        n_blocks=args.layers,
        n_heads=1,
        dropout_rate=args.dropout,
        session_max_len=args.session_length,
        use_key_padding_mask=True,
        loss="sampled_softmax",
        n_negatives=args.negatives,
        lr=args.learning_rate,
        batch_size=args.batch_size,
        get_trainer_func=lambda: trainer,
        **options,
    )


def train(args: argparse.Namespace) -> None:
    from pytorch_lightning import Trainer, seed_everything
    from pytorch_lightning.callbacks import LambdaCallback

    sequences = read_sequences(args.sequences)
    splits = {name: Split(sequences, TARGET_POSITIONS[name]) for name in args.splits}
    first_held_out = TARGET_POSITIONS["test" if args.refit else "validation"]
    training_data = as_dataset([items[:first_held_out] for items in sequences])
    evaluation_seconds = 0.0

    def end_epoch(trainer: "Trainer", module: "LightningModule") -> None:
        nonlocal evaluation_seconds
        now = time.process_time()
        seconds = now - start - evaluation_seconds
        epoch = trainer.current_epoch + 1
        trainer.should_stop = seconds >= args.cpu_seconds or epoch == args.epochs
        if epoch % args.evaluate_every and not trainer.should_stop:
            return
        model.is_fitted = True  # `recommend` refuses a model whose `fit` has not returned.
        with torch.random.fork_rng():  # Evaluation draws a seed, which would change the later epochs.
            metrics = {name: split.evaluate(model) for name, split in splits.items()}
        module.train()
        print(json.dumps({"epoch": epoch, "CPU seconds": round(seconds, 1), **metrics}), flush=True)
        evaluation_seconds += time.process_time() - now

    trainer = Trainer(
        accelerator="cpu",
        max_epochs=-1,
        callbacks=[LambdaCallback(on_train_epoch_end=end_epoch)],
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    seed_everything(args.seed, verbose=False)
    model = make_model(args, trainer)
    start = time.process_time()
    model.fit(training_data)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("sequences", type=Path, help="a sequences.jsonl.gz file, with one user's `items` a line")
    add("--seed", type=int, default=0)
    add("--cpu-seconds", type=float, default=600, help="stop after the epoch that passes this much training time")
    add("--epochs", type=int, help="or after this many")
    add("--refit", action="store_true", help="train on the validation items too")
    add("--evaluate-every", type=int, default=3, help="in epochs; the last epoch is always evaluated")
    add("--splits", nargs="+", choices=TARGET_POSITIONS, default=list(TARGET_POSITIONS))
    add("--width", type=int, default=64)
    add("--layers", type=int, default=2)
    # Tuned for recall per CPU second on beauty's validation split. eSASRec (Tikhonovich et al., 2025) has one LiGR
    # layer of width 256, sessions of 50 items, 256 negatives, a dropout of 0.2 and a rate of 0.001.
    add("--layer-type", choices=["ligr", "sasrec"], default="ligr")
    add("--feed-forward-ratio", type=int, default=1, help="of LiGR layers")
    add("--session-length", type=int, default=10)
    add("--negatives", type=int, default=64)
    add("--temperature", type=float, default=0, help="of cosine logits; 0 for dot products")
    add("--dropout", type=float, default=0.3)
    add("--learning-rate", type=float, default=0.005)
    add("--batch-size", type=int, default=128)
    args = parser.parse_args()
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)  # Adam's averages for rare items decay to denormals, which are slow.
    train(args)


if __name__ == "__main__":
    main()
