"""The peer of examples/image_classification.py: the same run with a flat head, at a given --head_learning_rate."""

from torch import Tensor, nn

from examples.image_classification import set_up, turn

from .baselines import Flat
from .fine_tuning import train_flat


class FlatModel(nn.Module):
    def __init__(self, backbone: nn.Module, num_labels: int) -> None:
        super().__init__()
        self.backbone, self.head = backbone, Flat(backbone.config.hidden_sizes[-1], num_labels)
        # Pooled features of a ReLU network are all positive, so they are centred as they change.
        self.centre = nn.BatchNorm1d(self.head.linear.in_features, affine=False)

    def forward(self, pixel_values: Tensor, labels: Tensor) -> dict[str, Tensor]:
        features = self.centre(self.backbone(pixel_values).pooler_output.flatten(1))
        return {"loss": self.head(features, labels).loss, "top": self.head.topk(features, 5).indices}


def main() -> None:
    args, options, splits, backbone = set_up()
    ids = {name: index for index, name in enumerate(sorted({row["labels"] for row in splits["train"]}))}
    splits = {name: [{**row, "labels": ids[row["labels"]]} for row in rows] for name, rows in splits.items()}
    count, collator = (360, turn) if options.rotation else (len(ids), None)
    train_flat(FlatModel(backbone, count), args, collator, splits)


if __name__ == "__main__":
    main()
