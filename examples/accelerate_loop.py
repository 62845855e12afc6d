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
from torch import Tensor, nn
from torch.utils.data import DataLoader
from transformers import BertConfig, BertModel

from hf_mixradix import MixedRadixForSequenceClassification, RowAdamW, head_learning_rate

NUM_LABELS = 8000
BATCH_SIZE = 64


def make_examples(labels: Tensor) -> list[dict[str, Tensor]]:
    """Three tokens spell the label in base 20, and a fourth is noise. Each position has its own range of ids."""
    ones = labels % 20
    twenties = labels // 20 % 20
    four_hundreds = labels // 400
    noise = torch.randint_like(labels, 60, 64)
    input_ids = torch.stack([ones, 20 + twenties, 40 + four_hundreds, noise], dim=1)
    return [{"input_ids": ids, "labels": label} for ids, label in zip(input_ids, labels, strict=True)]


def make_optimizer(model: MixedRadixForSequenceClassification) -> RowAdamW:
    backbone_parameters = [parameter for parameter in model.backbone.parameters() if parameter.requires_grad]
    groups = [
        {"params": backbone_parameters, "lr": 1e-4},
        {"params": list(model.classifier.parameters()), "lr": head_learning_rate(model.classifier, BATCH_SIZE)},
    ]
    return RowAdamW(model, groups)


@torch.no_grad()
def accuracy(model: nn.Module, loader: DataLoader, accelerator: Accelerator) -> float:
    model.eval()
    hits = []
    for batch in loader:
        predicted = model(batch["input_ids"], top_k=1).top_labels[:, 0]
        hits.append(accelerator.gather_for_metrics(predicted == batch["labels"]))
    return torch.cat(hits).float().mean().item()


def train_and_test(accelerator: Accelerator, steps: int) -> float:
    """Return the test accuracy."""
    train = make_examples(torch.arange(NUM_LABELS).repeat(2))
    test = make_examples(torch.randint(NUM_LABELS, (500,)))
    config = BertConfig(vocab_size=64, hidden_size=64, num_hidden_layers=1, num_attention_heads=2, intermediate_size=64)
    model = MixedRadixForSequenceClassification.from_backbone(BertModel(config), num_labels=NUM_LABELS)
    model.to(accelerator.device)

    # Both come before `prepare`, on every process: RowAdamW keeps the label rows out of DDP.
    model.place_labels(train, batch_size=256)
    row_optimizer = make_optimizer(model)

    train_loader = DataLoader(train, BATCH_SIZE, shuffle=True)
    test_loader = DataLoader(test, BATCH_SIZE)
    model, optimizer, train_loader, test_loader = accelerator.prepare(model, row_optimizer, train_loader, test_loader)

    model.train()
    endless_batches = itertools.chain.from_iterable(itertools.repeat(train_loader))
    for batch in itertools.islice(endless_batches, steps):
        loss = model(**batch).loss
        accelerator.backward(loss)
        accelerator.unscale_gradients()
        row_optimizer.clip_grad_norm_(1.0)  # Accelerate's own method does not take sparse gradients.
        optimizer.step()
        optimizer.zero_grad()
    return accuracy(model, test_loader, accelerator)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cpu", action="store_true")
    parser.add_argument("--steps", type=int, default=200)
    args = parser.parse_args()
    accelerator = Accelerator(cpu=args.cpu)
    set_seed(0)
    result = {"processes": accelerator.num_processes, "accuracy": train_and_test(accelerator, args.steps)}
    accelerator.print(json.dumps(result))

    # Free DDP before its process group. As the group's last owner, it can deadlock with Gloo's threads on the GIL.
    accelerator.free_memory()
    accelerator.end_training()


if __name__ == "__main__":
    main()
