"""The run of examples/image_classification.py, with our head or with a flat one at a given --head_learning_rate.

It takes the example's flags too. For `--rotation` with our head, run the example itself.
"""

from torch import Tensor, nn

from examples.image_classification import set_up, turn
from hf_mixradix import MixedRadixForImageClassification, MixedRadixTrainer

from .baselines import Flat
from .common import report
from .fine_tuning import take_own_arguments, train_flat, train_ours


class FlatModel(nn.Module):
    def __init__(self, backbone: nn.Module, num_labels: int) -> None:
        super().__init__()
        width = backbone.config.hidden_sizes[-1]
        self.backbone = backbone
        self.head = Flat(width, num_labels)
        # Pooled features of a ReLU network are all positive, so they are centred as they change.
        self.centre = nn.BatchNorm1d(width, affine=False)

    def forward(self, pixel_values: Tensor, labels: Tensor) -> dict[str, Tensor]:
        features = self.centre(self.backbone(pixel_values).pooler_output.flatten(1))
        return {"loss": self.head(features, labels).loss, "top": self.head.topk(features, 5).indices}


def main() -> None:
    own_args = take_own_arguments(__doc__)
    args, options, splits, backbone = set_up()
    names = sorted({example["labels"] for example in splits["train"]})
    data = options.folder.resolve().name
    if own_args.head == "ours":
        if options.rotation:
            raise SystemExit("--rotation is for the flat head; run examples/image_classification.py for ours")
        model = MixedRadixForImageClassification.from_backbone(backbone, label_names=names)
        trainer = MixedRadixTrainer(model, args, train_dataset=splits["train"], eval_dataset=splits["validation"])
        accuracy = train_ours(trainer, splits)
    else:
        label_ids = {name: index for index, name in enumerate(names)}
        for examples in splits.values():
            for example in examples:
                example["labels"] = label_ids[example["labels"]]
        if options.rotation:
            data += ", rotated"
            accuracy = train_flat(FlatModel(backbone, 360), args, turn, splits)
        else:
            accuracy = train_flat(FlatModel(backbone, len(names)), args, None, splits)
    report(own_args, "fine_tuning", ["data", "head"], [{"data": data, "head": own_args.head, **accuracy}])


if __name__ == "__main__":
    main()
