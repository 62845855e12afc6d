"""Labels in any number, with the structure that real ones have: broad topics, families, and near twins."""

import torch
from torch import Tensor

from hf_mixradix import MixedRadixClassificationHead, RowAdamW, head_learning_rate

SPREADS = {1000: 0.7, 40: 0.8, 4: 0.9, 1: 0.25}
"""For each number of labels that share a part of their centre, the size of that part."""
NOISE = 1.2


class Labels:
    """Each label is a centre, and its examples are noisy copies."""

    def __init__(self, count: int, hidden: int, device: torch.device) -> None:
        self.count, self.generator = count, torch.Generator(device).manual_seed(0)
        order = torch.randperm(count, generator=self.generator, device=device)
        self.centres = torch.zeros(count, hidden, device=device)
        for shared, spread in SPREADS.items():
            parts = torch.randn(count // shared + 1, hidden, generator=self.generator, device=device)
            self.centres.add_(parts[order // shared], alpha=spread)

    def examples(self, labels: Tensor) -> Tensor:
        centres = self.centres[labels]
        return centres.add_(torch.empty_like(centres).normal_(generator=self.generator), alpha=NOISE)

    def draw(self, *shape: int) -> tuple[Tensor, Tensor]:
        """Return new features and their labels."""
        labels = torch.randint(self.count, shape, generator=self.generator, device=self.centres.device)
        return self.examples(labels), labels

    def placed_head(self) -> MixedRadixClassificationHead:
        """Return a default head, placed on two examples of each label."""
        head = MixedRadixClassificationHead(self.centres.shape[1], self.count).to(self.centres.device)
        labels = torch.arange(self.count, device=self.centres.device).repeat(2)
        head.place_labels(self.examples(labels), labels)
        return head

    def train(self, head: MixedRadixClassificationHead, steps: int) -> MixedRadixClassificationHead:
        """Train a head at batch 256."""
        optimizer = RowAdamW(head.train(), lr=head_learning_rate(head))
        schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, steps)
        for _ in range(steps):
            head(*self.draw(256)).loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            schedule.step()
        return head.eval()
