"""Labels in any number, with the structure that real ones have: broad topics, families, and near duplicates."""

import torch
from torch import Tensor

from hf_mixradix import MixedRadixClassificationHead, RowAdamW, head_learning_rate

# Chosen by hand.
SPREADS = {1000: 0.7, 40: 0.8, 4: 0.9, 1: 0.25}
"""For each number of labels that share a component of their centre, that component's standard deviation."""
NOISE = 1.2
BATCH_SIZE = 256


class Labels:
    """Each label is a centre, and its examples are noisy copies."""

    def __init__(self, count: int, hidden_size: int, device: torch.device) -> None:
        self.count = count
        self.generator = torch.Generator(device).manual_seed(0)
        order = torch.randperm(count, generator=self.generator, device=device)
        self.centres = torch.zeros(count, hidden_size, device=device)
        for group_size, spread in SPREADS.items():
            components = torch.randn(count // group_size + 1, hidden_size, generator=self.generator, device=device)
            self.centres.add_(components[order // group_size], alpha=spread)

    def examples(self, labels: Tensor) -> Tensor:
        centres = self.centres[labels]
        noise = torch.empty_like(centres).normal_(generator=self.generator)
        return centres.add_(noise, alpha=NOISE)

    def draw(self, *shape: int) -> tuple[Tensor, Tensor]:
        """Return new features, `[*shape, hidden]`, and their labels."""
        labels = torch.randint(self.count, shape, generator=self.generator, device=self.centres.device)
        return self.examples(labels), labels

    def place(self, head: MixedRadixClassificationHead) -> None:
        """Place a head on two examples of each label."""
        labels = torch.arange(self.count, device=self.centres.device).repeat(2)
        head.place_labels(self.examples(labels), labels)

    def placed_head(self) -> MixedRadixClassificationHead:
        head = MixedRadixClassificationHead(self.centres.shape[1], self.count).to(self.centres.device)
        self.place(head)
        return head

    def train(self, head: MixedRadixClassificationHead, steps: int) -> MixedRadixClassificationHead:
        optimizer = RowAdamW(head.train(), lr=head_learning_rate(head))
        schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, steps)
        for _ in range(steps):
            head(*self.draw(BATCH_SIZE)).loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            schedule.step()
        return head.eval()
