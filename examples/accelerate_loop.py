"""A hand-written Accelerate loop on made-up data: place the labels, build RowAdamW, prepare, train.

accelerate launch --config_file examples/accelerate/ddp.yaml examples/accelerate_loop.py
torchrun --nproc-per-node 2 examples/accelerate_loop.py --cpu
"""

import argparse
import itertools
import json

import torch
from accelerate import Accelerator
from accelerate.utils import set_seed
from torch.utils.data import DataLoader
from transformers import BertConfig, BertModel

from hf_mixradix import MixedRadixForSequenceClassification, RowAdamW, head_learning_rate

NUM_LABELS = 8000
BATCH_SIZE = 64


def make_rows(labels: torch.Tensor) -> list[dict[str, torch.Tensor]]:
    """Three tokens spell the label, and a fourth is noise."""
    ids = torch.stack([labels % 20, 20 + labels // 20 % 20, 40 + labels // 400, torch.randint_like(labels, 60, 64)], 1)
    return [{"input_ids": row, "labels": label} for row, label in zip(ids, labels, strict=True)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cpu", action="store_true")
    parser.add_argument("--steps", type=int, default=200)
    args = parser.parse_args()
    accelerator = Accelerator(cpu=args.cpu)
    set_seed(0)
    train, test = make_rows(torch.arange(NUM_LABELS).repeat(2)), make_rows(torch.randint(NUM_LABELS, (500,)))
    config = BertConfig(vocab_size=64, hidden_size=64, num_hidden_layers=1, num_attention_heads=2, intermediate_size=64)
    model = MixedRadixForSequenceClassification.from_backbone(BertModel(config), num_labels=NUM_LABELS)

    # Both come before `prepare`, on every process: RowAdamW keeps the label rows out of DDP.
    model.to(accelerator.device).place_labels(train, batch_size=256)
    groups = [
        {"params": [parameter for parameter in model.backbone.parameters() if parameter.requires_grad], "lr": 1e-4},
        {"params": list(model.classifier.parameters()), "lr": head_learning_rate(model.classifier, BATCH_SIZE)},
    ]
    row_optimizer = RowAdamW(model, groups)
    loaders = DataLoader(train, BATCH_SIZE, shuffle=True), DataLoader(test, BATCH_SIZE)
    model, optimizer, train_loader, test_loader = accelerator.prepare(model, row_optimizer, *loaders)

    model.train()
    for batch in itertools.islice(itertools.chain.from_iterable(itertools.repeat(train_loader)), args.steps):
        accelerator.backward(model(**batch).loss)
        accelerator.unscale_gradients()
        row_optimizer.clip_grad_norm_(1.0)
        optimizer.step()
        optimizer.zero_grad()

    model.eval()
    with torch.no_grad():
        hits = [
            accelerator.gather_for_metrics(model(batch["input_ids"], top_k=1).top_labels[:, 0] == batch["labels"])
            for batch in test_loader
        ]
    accelerator.print(
        json.dumps({"processes": accelerator.num_processes, "accuracy": torch.cat(hits).float().mean().item()})
    )
    accelerator.end_training()


if __name__ == "__main__":
    main()
