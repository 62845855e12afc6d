"""The run of examples/image_classification.py, with our head or with a peer at a given --head_learning_rate.

The peers are a flat softmax, and a cosine head with a margin (CosFace); both have a BatchNorm neck.
It takes the example's flags too. For `--rotation` with our head, run the example itself.
"""

import sys

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from examples.image_classification import EPOCHS, set_up, turn
from hf_mixradix import MixedRadixForImageClassification, MixedRadixTrainer

from .baselines import Flat
from .common import parser, report
from .fine_tuning import train_flat, train_ours

# Tuned on Omniglot's validation images, at 16 x 16 pixels.
COSINE_SCALE = 12.0
COSINE_MARGIN = 0.2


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


class CosineModel(nn.Module):
    def __init__(self, backbone: nn.Module, num_labels: int) -> None:
        super().__init__()
        width = backbone.config.hidden_sizes[-1]
        self.backbone = backbone
        self.neck = nn.BatchNorm1d(width, affine=False)
        self.head = nn.Linear(width, num_labels, bias=False)
        nn.init.normal_(self.head.weight, std=0.01)

    def forward(self, pixel_values: Tensor, labels: Tensor) -> dict[str, Tensor]:
        features = self.neck(self.backbone(pixel_values).pooler_output.flatten(1))
        cosines = F.normalize(features) @ F.normalize(self.head.weight).T
        margins = torch.zeros_like(cosines).scatter_(1, labels[:, None], COSINE_MARGIN)
        return {"loss": F.cross_entropy(COSINE_SCALE * (cosines - margins), labels), "top": cosines.topk(5).indices}


PEERS = {"flat": FlatModel, "cosine": CosineModel}


def main() -> None:
    arguments = parser(__doc__)
    arguments.add_argument("--head", choices=[*PEERS, "ours"], default="flat")
    own_args, sys.argv[1:] = arguments.parse_known_args()  # The example's parser reads the other flags.
    args, options, splits, backbone = set_up()
    names = sorted({example["labels"] for example in splits["train"]})
    data = options.folder.resolve().name
    if args.num_train_epochs != EPOCHS:
        data += f", {args.num_train_epochs:g} epochs"
    if own_args.head == "ours":
        if options.rotation:
            raise SystemExit("--rotation is for the peers; run examples/image_classification.py for ours")
        model = MixedRadixForImageClassification.from_backbone(backbone, label_names=names)
        trainer = MixedRadixTrainer(model, args, train_dataset=splits["train"], eval_dataset=splits["validation"])
        accuracy = train_ours(trainer, splits)
    else:
        label_ids = {name: index for index, name in enumerate(names)}
        for examples in splits.values():
            for example in examples:
                example["labels"] = label_ids[example["labels"]]
        peer = PEERS[own_args.head]
        if options.rotation:
            data += ", rotated"
            accuracy = train_flat(peer(backbone, 360), args, turn, splits)
        else:
            accuracy = train_flat(peer(backbone, len(names)), args, None, splits)
    report(own_args, "fine_tuning", ["data", "head"], [{"data": data, "head": own_args.head, **accuracy}])


if __name__ == "__main__":
    main()
