"""The parallel setups that the Trainer supports, and what Accelerate needs before it wraps or shards the model."""

from transformers import Trainer

from ..tasks.base import MixedRadixModel
from .wrappers import core_model


def check_parallel_setup(trainer: Trainer) -> None:
    """Raise a ValueError unless placement can reach the whole model, as it can under DDP and FSDP2."""
    fsdp = trainer.accelerator.state.fsdp_plugin if trainer.is_fsdp_enabled else None
    uses_fsdp1 = fsdp is not None and fsdp.fsdp_version != 2
    if trainer.is_deepspeed_enabled or uses_fsdp1 or _splits_tensors_or_sequences(trainer):
        raise ValueError(
            "MixedRadixTrainer runs under DDP or FSDP2. DeepSpeed, FSDP1 and tensor, context or sequence "
            "parallelism would split or copy the head where placement cannot reach it"
        )
    if fsdp is not None and core_model(trainer.model).config.vocabulary:
        raise ValueError("FSDP would shard a vocabulary of digits where the input embedding cannot read it; use DDP")
    if fsdp is not None and fsdp.cpu_ram_efficient_loading:
        raise ValueError(
            "set FSDP's cpu_ram_efficient_loading to false: placement runs the backbone on every process before "
            "it is sharded, and all but the first would have empty weights"
        )


def _splits_tensors_or_sequences(trainer: Trainer) -> bool:
    config = getattr(trainer.accelerator, "parallelism_config", None)
    return config is not None and max(config.tp_size, config.cp_size, config.sp_size) > 1


def shard_embeddings_once(model: MixedRadixModel) -> None:
    """Keep the input embedding's parent module from being a unit of FSDP.

    Accelerate shards the input embedding by itself, and fails if it has already sharded the module around it.
    """
    try:
        embedding = model.get_input_embeddings()
    except NotImplementedError:
        return
    parents = {type(module).__name__ for module in model.modules() if embedding in set(module.children())}
    model._no_split_modules = set(model._no_split_modules) - parents  # type: ignore[assignment]


def allow_ddp_after_evaluation(trainer: Trainer) -> None:
    """Clear the mark that `evaluate()` leaves on the model.

    Accelerate would take the model as prepared and skip DDP, and the processes' weights would silently drift apart.
    """
    is_wrapped = trainer.model_wrapped is not trainer.model
    if not is_wrapped and not trainer.is_fsdp_enabled:
        vars(trainer.model).pop("_is_accelerate_prepared", None)
