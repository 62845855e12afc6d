"""Finding the model inside the wrappers that PEFT, DDP and `torch.compile` put around it."""

from torch import nn

from ..tasks.base import MixedRadixModel


def core_model(model: nn.Module | None) -> MixedRadixModel:
    """Return the mixed-radix model inside any wrappers. `model` may be None only because `Trainer.model` may."""
    if model is not None:
        for module in model.modules():
            if isinstance(module, MixedRadixModel):
                return module
    raise ValueError(
        f"MixedRadixTrainer needs a mixed-radix model, but got a {type(model).__name__}; "
        "load it with a MixedRadixFor... class, or use the stock Trainer"
    )
