"""`MixedRadixTrainer`: the stock Trainer, with placement, a rate for the head and per-axis losses."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from transformers import Trainer, TrainerCallback
from transformers.trainer_pt_utils import LengthGroupedSampler

from ..backbones.inspection import is_pretrained
from ..heads.labels import IGNORED, checked_labels
from ..models.features import NamedLabelCollator, is_stream, is_table, table_labels
from .arguments import option
from .checkpoints import last_whole_checkpoint
from .evaluation import core_model
from .optimizer import RowAdamW, head_learning_rate, set_sparse_gradients, tree_levels
from .sharing import SafeSaving

WARMUP_SHARE = 0.1
MAX_WARMUP_STEPS = 500
WARMUP_SCORES = 2**25
"""Warm-up steps times labels, at most: an unplaced tree scores every label."""
WARM_ROWS = 4
LEAST_BEAM = 16
ROW_OPTIMIZERS = ("adamw_torch", "adamw_torch_fused")


class _BeforeStep(TrainerCallback):
    def __init__(self) -> None:
        self.step = 0
        self.action: Callable[[], None] | None = None

    def on_step_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if self.action is not None and state.global_step >= self.step:
            action, self.action = self.action, None
            action()


def _shard_embeddings_once(model: Any) -> None:
    """Accelerate shards the input embedding by itself, and fails if it has already sharded the module around it."""
    with contextlib.suppress(NotImplementedError):
        embedding = model.get_input_embeddings()
        around = {type(module).__name__ for module in model.modules() if embedding in set(module.children())}
        model._no_split_modules = set(model._no_split_modules) - around


class MixedRadixTrainer(SafeSaving):
    """Takes `Trainer`'s arguments; `args` may be `TrainingArguments` or `MixedRadixTrainingArguments`."""

    @functools.wraps(Trainer.__init__)  # type: ignore[misc]
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self._axis_totals: Tensor | None = None
        self._late_placement, self._order = _BeforeStep(), torch.Generator()
        super().__init__(*args, **kwargs)
        self.add_callback(self._late_placement)
        self.label_smoother = None  # It would need every logit; the head smooths instead.
        self._configure_model()
        parallel = getattr(self.accelerator, "parallelism_config", None)
        split = parallel is not None and parallel.tp_size * parallel.cp_size * parallel.sp_size > 1
        old_fsdp = self.is_fsdp_enabled and self.accelerator.state.fsdp_plugin.fsdp_version != 2
        if self.is_deepspeed_enabled or split or old_fsdp:
            raise ValueError(
                "MixedRadixTrainer runs under DDP or FSDP2. DeepSpeed, FSDP1 and tensor, context or sequence "
                "parallelism would split or copy the head where placement cannot reach it"
            )
        if self.is_fsdp_enabled and self.accelerator.state.fsdp_plugin.cpu_ram_efficient_loading:
            raise ValueError(
                "set FSDP's cpu_ram_efficient_loading to false: placement runs the backbone on every process before "
                "it is sharded, and all but the first would have empty weights"
            )

    def _configure_model(self) -> None:
        core = self.core
        if self.args.label_smoothing_factor:
            core.head.label_smoothing = self.args.label_smoothing_factor
        if option(self.args, "axis_weights") is not None:
            core.head.axis_weights = option(self.args, "axis_weights")
        if self.is_fsdp_enabled:
            _shard_embeddings_once(core)
        core.processing_class = self.processing_class or getattr(self.data_collator, "tokenizer", None)

    def train(self, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
        if resume_from_checkpoint is True:
            resume_from_checkpoint = last_whole_checkpoint(str(self.args.output_dir))
        try:
            output = super().train(resume_from_checkpoint, *args, **kwargs)
        finally:
            set_sparse_gradients(self.core, False)
        self._settle_beam()
        return output

    def _get_dataloader(self, dataset: Any, *args: Any, **kwargs: Any) -> Any:
        if is_table(dataset):
            table_labels(self.core, dataset)
        collator = self.data_collator
        self.data_collator = NamedLabelCollator(collator, self.core.label_ids)
        try:
            return super()._get_dataloader(dataset, *args, **kwargs)
        finally:
            self.data_collator = collator

    def _get_train_sampler(self, *args: Any, **kwargs: Any) -> Any:
        sampler = super()._get_train_sampler(*args, **kwargs)
        if isinstance(sampler, LengthGroupedSampler):
            # It would draw from the global generator, and so give a resumed epoch another order.
            sampler.generator = self._order
        return sampler

    def _run_epoch(self, model: Any, epoch: int, *args: Any, **kwargs: Any) -> None:
        self._order.manual_seed((self.args.seed if self.args.data_seed is None else self.args.data_seed) + epoch)
        super()._run_epoch(model, epoch, *args, **kwargs)

    def _set_signature_columns_if_needed(self) -> None:
        if self._signature_columns is None:
            super()._set_signature_columns_if_needed()
            self._signature_columns = [*dict.fromkeys([*(self._signature_columns or ()), *self.core.input_names])]  # type: ignore[assignment]

    def _prepare_for_training(self, max_steps: int, train_dataloader: Any, resume_from_checkpoint: Any) -> Any:
        self._configure_model()
        for dataset in self._evaluation_sets():
            if is_table(dataset):
                table_labels(self.core, dataset)
        self._schedule_placement(max_steps, resuming=resume_from_checkpoint is not None)
        if self.model_wrapped is self.model and not self.is_fsdp_enabled:
            # An earlier evaluate() leaves this mark, and Accelerate would then skip DDP.
            vars(self.model).pop("_is_accelerate_prepared", None)
        prepared = super()._prepare_for_training(max_steps, train_dataloader, resume_from_checkpoint)
        set_sparse_gradients(self.core, self._row_optimizer is not None)
        return prepared

    def evaluation_loop(self, *args: Any, **kwargs: Any) -> Any:
        if (
            self.is_fsdp_enabled
            and not self.is_in_train
            and self.train_dataset is not None
            and not self.core.head.is_placed
        ):
            self._schedule_placement(0, resuming=False)  # Evaluation shards the model for good.
        return super().evaluation_loop(*args, **kwargs)

    def _evaluation_sets(self) -> list[Any]:
        found = self.eval_dataset
        return list(found.values()) if isinstance(found, dict) else [] if found is None else [found]

    def _sampling(self) -> dict[str, Any]:
        collator = NamedLabelCollator(self._get_collator_with_removed_columns(self.data_collator), self.core.label_ids)
        size = max(self.args.per_device_eval_batch_size, self.args.per_device_train_batch_size)
        return {"data_collator": collator, "batch_size": size}

    def _schedule_placement(self, max_steps: int, resuming: bool) -> None:
        head, mode, self._late_placement.action = self.core.head, option(self.args, "place_labels"), None
        again = mode == "again" and not resuming
        useful = head.plan.has_rows or head.plan.options.placement == "learned"
        trainable = any(parameter.requires_grad for parameter in head.parameters())
        if mode == "never" or (head.is_placed and not again) or not (useful and trainable):
            return
        if is_stream(stream := self.train_dataset) and iter(stream) is iter(stream):  # type: ignore[arg-type]
            raise ValueError(
                "train_dataset can be read only once, and placing the labels would use up its first rows; make its "
                "__iter__ start again, or call model.place_labels on other rows first"
            )
        if self.is_fsdp_enabled:
            # Sharded weights cannot be written later, and a checkpoint brings its own placement.
            if not resuming:
                self._move_model_to_device(self.model, self.args.device)  # type: ignore[arg-type]
                self._place(restart=None)
            return
        steps = option(self.args, "placement_warmup_steps")
        if steps is None:
            backbone = self.core.backbone
            untrained = not is_pretrained(backbone) and any(p.requires_grad for p in backbone.parameters())
            fresh = not head.is_trained or head.adopted
            steps = min(int(WARMUP_SHARE * max_steps), MAX_WARMUP_STEPS, WARMUP_SCORES // head.num_labels)
            steps *= resuming or (untrained and fresh and not again)
        if steps:
            self._late_placement.step = min(steps, max_steps - 1)
            # Rows that saw too few examples in the warm-up say less about their labels than class means do.
            seen = steps * self.get_total_train_batch_size(self.args)
            restart = (resuming or not head.is_trained) and (
                not head.plan.has_rows or seen < WARM_ROWS * head.num_labels
            )
            self._late_placement.action = functools.partial(self._place, restart=restart)
        else:
            self._place(restart=None)

    def _place(self, restart: bool | None) -> None:
        with self.accelerator.autocast():
            self.core.place_labels(
                self.train_dataset, **self._sampling(), progress=not self.args.disable_tqdm, restart=restart
            )
        # Moments from a warm-up describe weights that have just been replaced.
        if restart and self.optimizer is not None:
            for parameter in self.core.head.parameters():
                self.optimizer.state.pop(parameter, None)

    def _settle_beam(self) -> None:
        head = self.core.head
        if option(self.args, "settle_beam") and head.plan.routed and head.is_placed and not self.is_fsdp_enabled:
            # Training inputs are easy to route, so they can only show that a beam is too narrow.
            held_out = self._evaluation_sets()
            if not held_out and is_stream(self.train_dataset) and next(iter(self.train_dataset), None) is None:  # type: ignore[arg-type]
                return
            least = LEAST_BEAM if held_out else max(head.settled_beam, head.plan.default_beam)
            with self.accelerator.autocast():
                self.core.settle_beam((held_out or [self.train_dataset])[0], **self._sampling(), least=least)

    def create_optimizer(self, model: Any = None) -> Any:
        if self.optimizer is not None:
            return self.optimizer
        optimizer, args = super().create_optimizer(model), self.args
        core = core_model(model or self.model)  # type: ignore[arg-type]
        rate = option(args, "head_learning_rate")
        # Rows taken over from a model are part of it, and learn at its rate.
        if rate is None and "adam" in type(optimizer).__name__.lower() and not core.head.adopted:
            rate = head_learning_rate(core.head, self.get_total_train_batch_size(args))
            # A tree's features have a fixed scale, so its rate does not depend on the backbone's.
            rate = rate if core.head.plan.has_rows else max(rate, args.learning_rate)
        in_head, groups = set(core.head.parameters()), []
        for for_head in (False, True):
            for group in optimizer.param_groups:
                if members := [parameter for parameter in group["params"] if (parameter in in_head) == for_head]:
                    groups.append(
                        {**group, "params": members} | ({"lr": rate} if for_head and rate is not None else {})
                    )
        optimizer.param_groups[:] = groups

        stock = args.optim in ROW_OPTIMIZERS and self.optimizer_cls_and_kwargs is None
        if option(args, "row_updates") and stock and tree_levels(core) and not self.is_fsdp_enabled and args.n_gpu <= 1:
            self.optimizer = RowAdamW(self.model, groups)  # type: ignore[arg-type]
        return self.optimizer

    @property
    def _row_optimizer(self) -> RowAdamW | None:
        optimizer = self.optimizer
        while hasattr(optimizer, "optimizer"):
            optimizer = optimizer.optimizer  # type: ignore[union-attr]
        return optimizer if isinstance(optimizer, RowAdamW) else None

    def _clip_grad_norm(self, model: nn.Module) -> Any:
        if (optimizer := self._row_optimizer) is None:
            return super()._clip_grad_norm(model)
        self.accelerator.unscale_gradients()
        return optimizer.clip_grad_norm_(self.args.max_grad_norm if self.args.max_grad_norm > 0 else torch.inf)

    def _get_grad_norm(self, model: nn.Module, grad_norm: Any = None) -> Any:
        if grad_norm is None and self._row_optimizer is not None:
            return self._clip_grad_norm(model)
        return super()._get_grad_norm(model, grad_norm)

    def get_batch_samples(self, epoch_iterator: Any, num_batches: int, device: torch.device) -> Any:
        return super().get_batch_samples(map(self._without_repeats, epoch_iterator), num_batches, device)

    def _without_repeats(self, batch: Any) -> Any:
        """Ignore the examples that Accelerate repeats to give every process a full last batch."""
        state = self.accelerator.gradient_state
        if self.args.world_size > 1 and state.end_of_dataloader and state.remainder > 0 and "labels" in batch:
            batch["labels"] = labels = batch["labels"].clone()
            labels[max(0, state.remainder - self.args.process_index * len(labels)) :] = IGNORED
        return batch

    def _get_num_items_in_batch(self, batch_samples: list[Any], device: torch.device) -> Any:
        core = self.core
        head = core.head
        if (
            (head.class_weights is not None or len(head.plan.shape) > 1)
            and batch_samples
            and "labels" in batch_samples[0]
        ):
            # The stock count is of label entries, but the loss is a mean over labels, by their weights.
            total = torch.zeros((), device=device)
            for labels in (core.targets(batch["labels"]).to(device) for batch in batch_samples):
                examples = labels.shape[: 1 + core.is_per_position]
                total += head.example_weights(checked_labels(labels, examples, head.plan.shape)).sum()
            if self.args.average_tokens_across_devices:
                total = self.accelerator.reduce(total, "sum")
            return total.expand(self.args.n_gpu, 1) if self.args.n_gpu > 1 else total
        return super()._get_num_items_in_batch(batch_samples, device)

    def compute_loss(
        self, model: Any, inputs: Any, return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> Any:
        loss, output = super().compute_loss(model, inputs, True, num_items_in_batch)
        if model.training and getattr(output, "axis_losses", None) is not None:
            axes = output.axis_losses.detach().view(-1, len(self.core.head.radices)).sum(0)
            self._axis_totals = axes if self._axis_totals is None else self._axis_totals + axes
        return (loss, output) if return_outputs else loss

    def _maybe_log_save_evaluate(self, *args: Any, **kwargs: Any) -> None:
        self._steps_to_log = self.state.global_step - self._globalstep_last_logged
        super()._maybe_log_save_evaluate(*args, **kwargs)

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        if "loss" in logs and self._axis_totals is not None:
            totals = self.accelerator.reduce(
                self._axis_totals, "sum" if self.args.average_tokens_across_devices else "mean"
            )
            logs |= {f"axis_{axis}_loss": total / self._steps_to_log for axis, total in enumerate(totals.tolist())}
        if "loss" in logs or "train_loss" in logs:
            self._axis_totals = None
        super().log(logs, start_time)
