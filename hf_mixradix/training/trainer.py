"""`MixedRadixTrainer`: the stock Trainer, with placement, a rate for the head, and evaluation from the top labels."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import Trainer
from transformers.trainer import TRAINER_STATE_NAME
from transformers.trainer_pt_utils import LengthGroupedSampler
from transformers.trainer_utils import EvalLoopOutput, TrainOutput, default_compute_objective

from ..backbones.batches import is_table, row_count
from ..fitting.collator import LabelCollator
from ..fitting.dataset_labels import check_class_names, table_labels
from ..heads.labels import IGNORED, checked_labels
from ..hub.staging import staged
from ..models.saving import write_card
from ..tasks.base import MixedRadixModel
from .arguments import option
from .callbacks import SPEED_METRICS, EpochOrder, Records, core_model
from .checkpoints import check_checkpoint, last_whole_checkpoint
from .evaluation import Evaluation
from .finishing import finish_training
from .numerics import check_not_diverged, widen_weights
from .optimizer import (
    RowAdamW,
    head_learning_rate,
    ngram_learning_rate,
    ngram_tables,
    row_tables,
    set_sparse_gradients,
    with_own_rates,
)
from .placement import Placement, evaluation_sets
from .pushing import push_checkpoint, queue_upload, write_trainer_card

ROW_OPTIMIZERS = ("adamw_torch", "adamw_torch_fused")


def _shard_embeddings_once(model: Any) -> None:
    """Accelerate shards the input embedding by itself, and fails if it has already sharded the module around it."""
    with contextlib.suppress(NotImplementedError):
        embedding = model.get_input_embeddings()
        around = {type(module).__name__ for module in model.modules() if embedding in set(module.children())}
        model._no_split_modules = set(model._no_split_modules) - around


class MixedRadixTrainer(Trainer):
    """Takes `Trainer`'s arguments; `args` may be `TrainingArguments` or `MixedRadixTrainingArguments`."""

    _last_batch: Any = None
    _resuming = False
    _repeats = 0

    @functools.wraps(Trainer.__init__)  # type: ignore[misc]
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._placement, self._order, self._records = Placement(self, self._raw_row_collator), EpochOrder(), Records()
        for callback in (self._placement, self._order, self._records):
            self.add_callback(callback)
        self._evaluation = Evaluation(self)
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

    @property
    def core(self) -> MixedRadixModel:
        return core_model(self.model)  # type: ignore[arg-type]

    @property
    def has_own_loss(self) -> bool:
        """Whether the user computes the loss, which may need every logit."""
        return self.compute_loss_func is not None or not type(self).compute_loss.__module__.startswith("hf_mixradix.")

    def _configure_model(self) -> None:
        core = self.core
        with self.compute_loss_context_manager():  # It refuses axis_weights that do not fit the head.
            pass
        self.model_accepts_loss_kwargs |= core.head.plan.multi_label  # `get_batch_samples` counts its rows.
        if self.is_fsdp_enabled:
            _shard_embeddings_once(core)
        core.processing_class = self.processing_class or getattr(self.data_collator, "tokenizer", core.processing_class)
        core.sync_config()

    def train(self, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
        if resume_from_checkpoint is True:
            resume_from_checkpoint = last_whole_checkpoint(str(self.args.output_dir))
        if self.model is not None:
            self.core.head.plan.check_trainable()
        no_rows = self.train_dataset is None or row_count(self.train_dataset) == 0
        if no_rows and self.model is not None and self.core.reads_label_texts:
            self.core.place_labels(progress=not self.args.disable_tqdm)
            self.finish()
            return TrainOutput(0, 0.0, {})
        self._resuming = bool(resume_from_checkpoint)
        if self.model is not None:  # A search drops each trial's model, and the next is yet to be made.
            widen_weights(self.core, keep_bfloat16=self.args.bf16)
            if self._resuming and not self.is_fsdp_enabled:
                check_checkpoint(self.core, Path(resume_from_checkpoint), with_optimizer=not self.args.save_only_model)
        try:
            output = super().train(resume_from_checkpoint, *args, **kwargs)
        finally:
            self._records.is_training = False
            if self.model is not None:
                set_sparse_gradients(self.core, False)
        self._check_not_diverged()
        self.finish()
        return output

    def finish(self) -> None:
        """Fit what follows training, on the first evaluation set if there is one. `train` ends with this."""
        sampling = self._placement.sampling()
        finish_training(self, sampling["data_collator"], sampling["batch_size"], self._placement.settled_beam)

    def call_model_init(self, trial: Any = None) -> nn.Module:
        model = super().call_model_init(trial)
        widen_weights(core_model(model), keep_bfloat16=self.args.bf16)
        return model

    def _check_not_diverged(self) -> None:
        # A search goes on to its next trial, and scores this one as it is.
        if self.state.global_step and self.hp_search_backend is None:
            # A sharded backbone cannot be run alone, and a user's own loss may take batches that it cannot read.
            batch = None if self.is_fsdp_enabled or self.has_own_loss else self._last_batch
            check_not_diverged(self.core, batch, self.state.global_step)

    def set_initial_training_values(self, *args: Any, **kwargs: Any) -> Any:
        """Also ready the model: this is the one public call of a run between loading it and wrapping or sharding it."""
        values = super().set_initial_training_values(*args, **kwargs)
        self._configure_model()
        set_sparse_gradients(self.core, self._row_optimizer is not None)
        for dataset in filter(is_table, evaluation_sets(self)):
            table_labels(self.core, dataset)
        self._placement.schedule(max_steps=values[-1], resuming=self._resuming)
        if self.model_wrapped is self.model and not self.is_fsdp_enabled:
            # An earlier evaluate() leaves this mark, and Accelerate would then skip DDP.
            vars(self.model).pop("_is_accelerate_prepared", None)
        return values

    def get_train_dataloader(self) -> Any:
        batcher = loader = self._with_named_labels(super().get_train_dataloader)
        while getattr(batcher, "batch_sampler", None) is not None:
            batcher = batcher.batch_sampler
        if isinstance(sampler := getattr(batcher, "sampler", None), LengthGroupedSampler):
            sampler.generator = self._order.generator  # The global one would give a resumed epoch another order.
        return loader

    def get_eval_dataloader(self, eval_dataset: Any = None) -> Any:
        return self._with_named_labels(super().get_eval_dataloader, eval_dataset)

    def get_test_dataloader(self, test_dataset: Any) -> Any:
        """Keep the rows' order, which the stock method gives up when training groups them by length."""
        strategy, self.args.train_sampling_strategy = self.args.train_sampling_strategy, "sequential"
        try:
            return self._with_named_labels(super().get_test_dataloader, test_dataset)
        finally:
            self.args.train_sampling_strategy = strategy

    def _with_named_labels(self, make_loader: Callable[..., Any], *args: Any) -> Any:
        """Make a stock DataLoader that takes labels by name and checks each batch's, and check all those of a table."""
        collator = self.data_collator
        self.data_collator = LabelCollator(collator, self.core)
        try:
            loader = make_loader(*args)
        finally:
            self.data_collator = collator
        check_class_names(self.core, loader.dataset)
        if is_table(loader.dataset):
            table_labels(self.core, loader.dataset)
        return loader

    def _set_signature_columns_if_needed(self) -> None:
        if self._signature_columns is None:
            super()._set_signature_columns_if_needed()
            columns = [*(self._signature_columns or ()), *self.core.input_names, "sample_weights", "shift_labels"]
            self._signature_columns = list(dict.fromkeys(columns))  # type: ignore[assignment]

    def _raw_row_collator(self) -> Any:
        return self._get_collator_with_removed_columns(LabelCollator(self.data_collator, self.core))

    def create_optimizer(self, model: Any = None) -> Any:
        """Give the head and an n-gram table their own rates, and large tables `RowAdamW`."""
        if self.optimizer is not None:
            return self.optimizer
        optimizer, args = super().create_optimizer(model), self.args
        core = core_model(model or self.model)  # type: ignore[arg-type]
        rate, ngram_rate = option(args, "head_learning_rate"), option(args, "ngram_learning_rate")
        is_adam, batch_size = "adam" in type(optimizer).__name__.lower(), self.get_total_train_batch_size(args)
        # Rows taken over from a model are part of it, and learn at its rate.
        if rate is None and is_adam and not core.head.adopted:
            rate = head_learning_rate(core.head, batch_size)
            # A tree's features have a fixed scale, so its rate does not depend on the backbone's.
            rate = rate if core.head.plan.has_rows else max(rate, args.learning_rate)
        if ngram_rate is None and is_adam:
            ngram_rate = ngram_learning_rate(batch_size)
        own_rates = [({table.weight for table in ngram_tables(core)}, ngram_rate), (set(core.head.parameters()), rate)]
        optimizer.param_groups[:] = groups = with_own_rates(optimizer.param_groups, own_rates)

        stock = args.optim in ROW_OPTIMIZERS and self.optimizer_cls_and_kwargs is None
        if option(args, "row_updates") and stock and row_tables(core) and not self.is_fsdp_enabled and args.n_gpu <= 1:
            # Schedules with a floor scale it by the optimizer's default rate.
            self.optimizer = RowAdamW(self.model, groups, lr=args.learning_rate)  # type: ignore[arg-type]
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
        batches, count = super().get_batch_samples(map(self._without_repeats, epoch_iterator), num_batches, device)
        self._last_batch = batches[-1] if batches else self._last_batch
        core, head = self.core, self.core.head
        if head.plan.multi_label and count is not None:  # The loss is a mean over rows, whatever labels they have.
            total = torch.tensor(sum(len(batch["labels"]) for batch in batches) - self._repeats, device=device)
            self._repeats = 0
            return batches, self._over_devices(total)
        if count is None or (len(head.plan.shape) == 1 and (head.class_weights is None or self.compute_loss_func)):
            return batches, count
        # The stock count is of label entries, but the loss is a mean over labels, by their weights.
        total = torch.zeros((), device=device)
        for labels in (core.targets(batch["labels"]).to(device) for batch in batches):
            examples = labels.shape[: 1 + core.is_per_position]
            total += head.example_weights(checked_labels(labels, examples, head.plan.shape)).sum()
        return batches, self._over_devices(total)

    def _over_devices(self, total: Tensor) -> Tensor:
        if self.args.average_tokens_across_devices:
            total = self.accelerator.reduce(total, "sum")
        return total.expand(self.args.n_gpu, 1) if self.args.n_gpu > 1 else total

    def _without_repeats(self, batch: Any) -> Any:
        """Ignore the examples that Accelerate repeats to give every process a full last batch."""
        state = self.accelerator.gradient_state
        if self.args.world_size > 1 and state.end_of_dataloader and state.remainder > 0 and "labels" in batch:
            rows = len(labels := batch["labels"])
            first = min(rows, max(0, state.remainder - self.args.process_index * rows))
            if not self.core.head.plan.multi_label:
                batch["labels"] = labels.index_fill(0, torch.arange(first, rows, device=labels.device), IGNORED)
            elif not self.has_own_loss:  # Here a row with no label still counts.
                weights = batch.get("sample_weights", 1.0) * (torch.arange(rows, device=labels.device) < first)
                batch["sample_weights"], self._repeats = weights, rows - first
        return batch

    @contextlib.contextmanager
    def compute_loss_context_manager(self) -> Iterator[None]:  # type: ignore[override]
        """Also apply the arguments that shape the loss. They belong to this Trainer, and are not left on the model."""
        core, head, weights = self.core, self.core.head, option(self.args, "axis_weights")
        with contextlib.ExitStack() as stack:
            for owner, name, value in (
                (head, "label_smoothing", self.args.label_smoothing_factor or None),
                (head, "axis_weights", weights),
                (core, "training_returns_logits", self.has_own_loss or None),
                (core, "hints_at_trainer", False),
            ):
                if value is not None:
                    stack.callback(setattr, owner, name, getattr(owner, name))
                    setattr(owner, name, value)
            stack.enter_context(super().compute_loss_context_manager())
            yield

    def compute_loss(self, model: Any, inputs: Any, return_outputs: Any = False, num_items_in_batch: Any = None) -> Any:
        if self.compute_loss_func is not None and "sample_weights" in inputs:
            raise ValueError(
                "the rows have sample_weights, which compute_loss_func is not given; "
                "drop the column, or override compute_loss, whose inputs hold them"
            )
        loss, output = super().compute_loss(model, inputs, True, num_items_in_batch)
        if model.training and getattr(output, "axis_losses", None) is not None:
            self._records.axis_losses += output.axis_losses.detach().view(-1, len(self.core.head.radices)).sum(0)
        return (loss, output) if return_outputs else loss

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        if not math.isfinite(logs.get("grad_norm", 0)):  # Under fp16 this may only be a step that was skipped.
            self._check_not_diverged()
        if "loss" in logs and isinstance(sums := self._records.axis_losses, Tensor):
            sums = self.accelerator.reduce(sums, "sum" if self.args.average_tokens_across_devices else "mean")
            steps = max(1, self._records.steps)
            logs |= {f"axis_{axis}_loss": total / steps for axis, total in enumerate(sums.tolist())}
        super().log(logs, start_time)

    def evaluation_loop(self, dataloader: Any, *args: Any, **kwargs: Any) -> EvalLoopOutput:
        """Also report the head's own metrics, from running sums that `prediction_step` keeps."""
        unplaced = self.train_dataset is not None and not self.core.head.is_placed
        if self.is_fsdp_enabled and not self.is_in_train and unplaced:
            self._placement.schedule(0, resuming=False)  # Evaluation shards the model for good.
        loop = functools.partial(super().evaluation_loop, dataloader, *args, **kwargs)
        return self._evaluation.run(loop, getattr(dataloader, "dataset", None), kwargs.get("metric_key_prefix", "eval"))

    def hyperparameter_search(
        self, hp_space: Any = None, compute_objective: Any = None, *args: Any, **kwargs: Any
    ) -> Any:
        """The default objective is the stock one: the sum of `compute_metrics`' values, or without those the loss."""

        def stock_objective(metrics: dict[str, float]) -> float:
            added = self._evaluation.added_metrics
            kept = (name for name in metrics if name not in added and not name.endswith(SPEED_METRICS))
            return default_compute_objective({name: metrics[name] for name in kept})

        return super().hyperparameter_search(hp_space, compute_objective or stock_objective, *args, **kwargs)

    def prediction_step(
        self, model: nn.Module, inputs: dict[str, Any], prediction_loss_only: bool, ignore_keys: Any = None
    ) -> tuple[Any, Any, Any]:
        return self._evaluation.step(model, inputs, prediction_loss_only)

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        """Save the model with its tokenizer or processor, all or nothing."""
        self._check_not_diverged()
        if self._records.is_training:
            self.core.record_metrics(self._records.metrics)
        folder, is_checkpoint = Path(output_dir or str(self.args.output_dir)), _internal_call and output_dir
        with staged(folder) if self.args.should_save else contextlib.nullcontext(folder) as staging:
            super().save_model(str(staging), _internal_call=True)
            if self.args.should_save:
                write_card(self.core, staging, self.hub_model_id or str(folder))
                if is_checkpoint:  # Its state file marks it as whole, so an earlier run's goes before it is rewritten.
                    (folder / TRAINER_STATE_NAME).unlink(missing_ok=True)
        if is_checkpoint:
            self.accelerator.wait_for_everyone()
        if self.args.push_to_hub and not _internal_call:
            self.push_to_hub(commit_message="Model save")

    def _save_rng_state(self, output_dir: str) -> None:
        super()._save_rng_state(output_dir)
        self.accelerator.wait_for_everyone()  # The state file follows, and must follow every process's part.

    def create_model_card(self, *, model_name: str | None = None, **details: Any) -> None:  # type: ignore[override]
        """Write the card, unless the user has edited it. Takes the stock method's keywords."""
        if self.is_world_process_zero():
            write_trainer_card(self, model_name, **details)

    def push_to_hub(
        self,
        commit_message: str | None = "End of training",
        blocking: bool = True,
        token: str | None = None,
        revision: str | None = None,
        private: bool | None = None,
        **kwargs: Any,
    ) -> Any:
        """Save the model and its card in `output_dir`, and upload them after any checkpoint that is on its way."""
        self.callback_handler.on_push_begin(self.args, self.state, self.control)
        if self.hub_model_id is None:
            self.init_hf_repo(token, private)
        self.save_model(_internal_call=True)
        if not self.is_world_process_zero():
            return None
        self.create_model_card(**kwargs)
        job = queue_upload(self, Path(str(self.args.output_dir)), token, revision, commit_message=commit_message)
        return job.result() if blocking else job

    def _push_from_checkpoint(self, checkpoint_folder: str) -> None:
        """Upload in the background. The stock method would leave out the label names, and replace an edited card."""
        if self.is_world_process_zero() and self.args.hub_strategy != "end":
            push_checkpoint(self, Path(checkpoint_folder))
