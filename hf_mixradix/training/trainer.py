"""`MixedRadixTrainer`: the stock Trainer, with label placement, sparse updates, top-k evaluation and finishing.

The class only hooks into the stock methods. The work is done in this package's other modules.
"""

import contextlib
import functools
import inspect
import math
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from pathlib import Path
from typing import Any, cast

import torch
from huggingface_hub import CommitInfo
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader, Dataset
from transformers import DataCollator, Trainer
from transformers.trainer_utils import BestRun, EvalLoopOutput, TrainOutput, default_compute_objective
from transformers.utils import ModelOutput

from ..backbones.batches import Batch, Collator, Example
from ..fitting.collator import LabelCollator
from ..fitting.metrics import AXIS_ACCURACY, has_meaningful_axes
from ..fitting.sequences import SequenceCollator
from ..hub.staging import staged
from ..models.saving import write_card
from ..tasks.base import MixedRadixModel
from .callbacks import SPEED_METRICS, AxisLosses, CardRecorder
from .checkpoints import check_checkpoint, last_whole_checkpoint, mark_as_not_whole
from .data import EpochSeeding, check_evaluation_labels, loader_with_checked_labels, sequential_sampling, training_set
from .evaluation import Evaluation, Predictions
from .finishing import finish_training
from .loss import RepeatMasker, loss_divisor, loss_settings
from .negatives import FREQUENCIES_FILE, NegativeSeeding, count_negatives, restore_negatives, save_negatives
from .numerics import check_not_diverged, upcast_trainable_weights
from .optimizer import set_sparse_gradients
from .optimizer_setup import adapt_optimizer, row_optimizer
from .parallelism import allow_ddp_after_evaluation, check_parallel_setup, shard_embeddings_once
from .placement import Placement
from .pushing import output_folder, push_checkpoint, queue_upload, write_trainer_card
from .scratch import BatchCentring
from .wrappers import core_model


class MixedRadixTrainer(Trainer):
    """Takes `Trainer`'s arguments; `args` may be `TrainingArguments` or `MixedRadixTrainingArguments`."""

    _last_batch: Batch | None = None
    _resuming = False

    @functools.wraps(Trainer.__init__)  # type: ignore[misc]
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        given = inspect.signature(Trainer.__init__).bind(self, *args, **kwargs).arguments
        if given.get("data_collator") is None and self.core.can_generate():
            self.data_collator = cast(DataCollator, SequenceCollator(self.core))
        self._placement = Placement(self, self._raw_example_collator)
        self._epoch_seeding = EpochSeeding()
        self._axis_losses = AxisLosses()
        self._card = CardRecorder()
        callbacks = (self._placement, self._epoch_seeding, self._axis_losses, self._card)
        for callback in (*callbacks, BatchCentring(), NegativeSeeding()):
            self.add_callback(callback)
        self._evaluation = Evaluation(self)
        self.label_smoother = None  # It would need every logit; the head smooths instead.
        self._configure_model()
        check_parallel_setup(self)

    @property
    def core(self) -> MixedRadixModel:
        """The model, without the wrappers of PEFT or DDP."""
        return core_model(self.model)

    @property
    def has_own_loss(self) -> bool:
        """Whether the user computes the loss, which may need every logit."""
        is_overridden = not type(self).compute_loss.__module__.startswith("hf_mixradix.")
        return is_overridden or self.compute_loss_func is not None

    def _configure_model(self) -> None:
        model = self.core
        with self.compute_loss_context_manager():  # Entering it refuses axis_weights that do not fit the head.
            pass
        if model.head.plan.multi_label:  # It takes no divisor from the stock Trainer, but `loss_divisor` suits it.
            self.model_accepts_loss_kwargs = True
        if self.is_fsdp_enabled:
            shard_embeddings_once(model)
        if self.args.n_gpu > 1:  # The stock Trainer does this by an assignment, which a PEFT wrapper keeps to itself.
            model.set_use_kernels(False)
        if self.processing_class:
            model.processing_class = self.processing_class
        else:
            model.processing_class = getattr(self.data_collator, "tokenizer", model.processing_class)
        model.sync_config()

    # A run

    def train(self, resume_from_checkpoint: str | bool | None = None, *args: Any, **kwargs: Any) -> TrainOutput:
        """Place the labels, train and `finish`. A model with label texts needs no training examples."""
        checkpoint = resume_from_checkpoint
        if checkpoint is True:
            checkpoint = str(last_whole_checkpoint(output_folder(self)))
        self._resuming = bool(checkpoint)

        if self.model is not None:  # A hyperparameter search drops each trial's model, and makes the next one later.
            model = self.core
            model.head.plan.check_trainable()
            if training_set(self) is None and model.reads_label_texts:
                model.place_labels(progress=not self.args.disable_tqdm)
                self.finish()
                return TrainOutput(global_step=0, training_loss=0.0, metrics={})
            upcast_trainable_weights(model, keep_bfloat16=self.args.bf16)
            if checkpoint and not self.is_fsdp_enabled:
                check_checkpoint(model, Path(checkpoint), with_optimizer=not self.args.save_only_model)
            if checkpoint:
                restore_negatives(model, Path(checkpoint))

        try:
            output = super().train(checkpoint, *args, **kwargs)
        finally:
            self._card.is_training = False
            if self.model is not None:
                set_sparse_gradients(self.core, False)
        self._check_not_diverged()
        self.finish()
        return output

    def finish(self) -> None:
        """Mix hybrid features, blend label texts, tune the search, calibrate and measure, as far as each applies.

        `train` ends with this. It uses the first evaluation set, and keeps its results in `model.fitted`.
        """
        finish_training(self, self._raw_example_collator(), self._placement.beam_before_training, self.has_own_loss)

    def call_model_init(self, *args: Any, **kwargs: Any) -> nn.Module:
        model = super().call_model_init(*args, **kwargs)
        upcast_trainable_weights(core_model(model), keep_bfloat16=self.args.bf16)
        return model

    def set_initial_training_values(self, *args: Any, **kwargs: Any) -> tuple[int, int, int, int, int, int | None, int]:
        """Also prepare the model: this is a run's one public call between loading it and wrapping or sharding it."""
        values = super().set_initial_training_values(*args, **kwargs)
        self._configure_model()
        set_sparse_gradients(self.core, False)
        optimizer = row_optimizer(self)
        if optimizer is not None:
            optimizer.use_sparse_gradients()
        check_evaluation_labels(self)
        self._placement.schedule(max_steps=values[-1], resuming=self._resuming)
        if not self._resuming:
            count_negatives(self.core, training_set(self))
        allow_ddp_after_evaluation(self)
        return values

    def _check_not_diverged(self) -> None:
        is_trial = self.hp_search_backend is not None  # A search scores a diverged trial as it is, and goes on.
        if is_trial or not self.state.global_step:
            return
        # A sharded backbone cannot be run alone, and a user's own loss may take batches that the model cannot read.
        batch = None if self.is_fsdp_enabled or self.has_own_loss else self._last_batch
        check_not_diverged(self.core, batch, self.state.global_step)

    # Data

    def get_train_dataloader(self) -> DataLoader[Example]:
        loader = loader_with_checked_labels(self, super().get_train_dataloader)
        self._epoch_seeding.attach(loader)
        return loader

    def get_eval_dataloader(self, eval_dataset: str | Dataset[Example] | None = None) -> DataLoader[Example]:
        return loader_with_checked_labels(self, functools.partial(super().get_eval_dataloader, eval_dataset))

    def get_test_dataloader(self, test_dataset: Dataset[Example]) -> DataLoader[Example]:
        with sequential_sampling(self.args):
            return loader_with_checked_labels(self, functools.partial(super().get_test_dataloader, test_dataset))

    def _set_signature_columns_if_needed(self) -> None:
        """Keep the columns that `forward` takes through `**kwargs`, which `remove_unused_columns` would drop."""
        if self._signature_columns is not None:
            return
        super()._set_signature_columns_if_needed()
        columns = [*(self._signature_columns or ()), *self.core.input_names, "sample_weights", "shift_labels"]
        self._signature_columns = list(dict.fromkeys(columns))  # type: ignore[assignment]

    def _raw_example_collator(self) -> Collator:
        """Return a collator for examples that come straight from a data set, with their unused columns."""
        return self._get_collator_with_removed_columns(LabelCollator(self.data_collator, self.core))

    # The optimizer

    def create_optimizer(self, model: nn.Module | None = None) -> Optimizer:
        """Give the head and n-gram tables their own learning rates, and large tables `RowAdamW`."""
        if self.optimizer is None:
            stock = super().create_optimizer(model)
            core = self.core if model is None else core_model(model)
            self.optimizer = adapt_optimizer(self, core, stock)
        return self.optimizer

    def _clip_grad_norm(self, model: nn.Module) -> Tensor:
        """Let `RowAdamW` clip, since torch's function refuses sparse gradients."""
        optimizer = row_optimizer(self)
        if optimizer is None:
            return super()._clip_grad_norm(model)
        self.accelerator.unscale_gradients()
        max_norm = self.args.max_grad_norm if self.args.max_grad_norm > 0 else torch.inf
        return optimizer.clip_grad_norm_(max_norm)

    def _get_grad_norm(self, model: nn.Module, grad_norm: Tensor | None = None) -> Tensor:
        """Without clipping, the stock method would measure the norm for the log with torch's function too."""
        if grad_norm is None and row_optimizer(self) is not None:
            return self._clip_grad_norm(model)
        return super()._get_grad_norm(model, grad_norm)

    # The loss

    def get_batch_samples(
        self, epoch_iterator: Iterator[dict[str, Tensor]], num_batches: int, device: torch.device
    ) -> tuple[list[Batch], Tensor | int | None]:
        """Return the batches of one optimizer step, and the divisor of their summed loss."""
        masker = RepeatMasker(self, self.has_own_loss)
        batches, stock_count = super().get_batch_samples(map(masker, epoch_iterator), num_batches, device)
        if batches:
            self._last_batch = batches[-1]
        if stock_count is None:
            return batches, None
        return batches, loss_divisor(self, batches, stock_count, masker.zero_weighted, device)

    @contextlib.contextmanager
    def compute_loss_context_manager(self) -> Iterator[None]:  # type: ignore[override]
        with loss_settings(self.core, self.args, self.has_own_loss), super().compute_loss_context_manager():
            yield

    def compute_loss(
        self,
        model: nn.Module,
        inputs: dict[str, Tensor],
        return_outputs: bool = False,
        num_items_in_batch: Tensor | int | None = None,
    ) -> Tensor | tuple[Tensor, ModelOutput]:
        if self.compute_loss_func is not None and "sample_weights" in inputs:
            raise ValueError(
                "the examples have sample_weights, which compute_loss_func is not given; "
                "drop the column, or override compute_loss, whose inputs hold them"
            )
        # The stock method multiplies the loss by the number of processes, whose gradients DDP will average.
        loss, output = super().compute_loss(model, inputs, return_outputs=True, num_items_in_batch=num_items_in_batch)
        axis_losses = getattr(output, "axis_losses", None)
        if model.training and axis_losses is not None:
            per_device = axis_losses.detach().view(-1, len(self.core.head.radices))  # DataParallel concatenates them.
            self._axis_losses.add(per_device.sum(0))
        return (loss, output) if return_outputs else loss

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        if not math.isfinite(logs.get("grad_norm", 0)):  # Under fp16 this may only be a step that was skipped.
            self._check_not_diverged()
        if "loss" in logs:
            logs |= self._axis_losses.means(self)
        # `evaluate` returns this dict, so what is not shown is put back.
        hidden = {name: logs.pop(name) for name in self._hidden_metrics(logs)}
        super().log(logs, start_time)
        logs |= hidden

    def _hidden_metrics(self, names: Iterable[str]) -> list[str]:
        """Return the accuracies of axes that mean nothing to the user, unless one chooses the best model."""
        accuracies = [name for name in names if AXIS_ACCURACY.search(name)]
        if not accuracies or has_meaningful_axes(self.core.head):
            return []
        return [] if AXIS_ACCURACY.search(str(self.args.metric_for_best_model)) else accuracies

    # Evaluation

    def evaluation_loop(self, dataloader: DataLoader[Example], *args: Any, **kwargs: Any) -> EvalLoopOutput:
        """Also report the head's own metrics, from running sums that `prediction_step` keeps."""
        awaits_placement = self.train_dataset is not None and not self.core.head.is_placed
        if self.is_fsdp_enabled and awaits_placement and not self.is_in_train:
            self._placement.schedule(max_steps=0, resuming=False)  # Evaluation shards the model for good.
        stock_loop = functools.partial(super().evaluation_loop, dataloader, *args, **kwargs)
        dataset = getattr(dataloader, "dataset", None)
        return self._evaluation.run(stock_loop, dataset, kwargs.get("metric_key_prefix", "eval"))

    def prediction_step(  # type: ignore[override]
        self,
        model: nn.Module,
        inputs: dict[str, Tensor],
        prediction_loss_only: bool,
        ignore_keys: list[str] | None = None,
    ) -> tuple[Tensor | None, Predictions | None, Tensor | None]:
        return self._evaluation.step(model, inputs, prediction_loss_only)

    def hyperparameter_search(
        self,
        hp_space: Callable[..., dict[str, float]] | None = None,
        compute_objective: Callable[[dict[str, float]], float] | None = None,
        *args: Any,
        **kwargs: Any,
    ) -> BestRun | list[BestRun]:
        """The default objective is the stock one: the sum of `compute_metrics`' values, or without those the loss."""

        def stock_objective(metrics: dict[str, float]) -> float:
            added = self._evaluation.added_metrics
            names = [name for name in metrics if name not in added and not name.endswith(SPEED_METRICS)]
            return default_compute_objective({name: metrics[name] for name in names})

        if compute_objective is None:
            compute_objective = stock_objective
        return super().hyperparameter_search(hp_space, compute_objective, *args, **kwargs)

    # Saving and pushing

    def save_model(self, output_dir: str | None = None, _internal_call: bool = False) -> None:
        """Save the model with its card and its tokenizer or processor, atomically."""
        self._check_not_diverged()
        if self._card.is_training:
            self.core.record_metrics(self._card.metrics)
        folder = Path(output_dir) if output_dir else output_folder(self)
        is_checkpoint = _internal_call and bool(output_dir)

        if self.args.should_save:
            with staged(folder) as staging:
                super().save_model(str(staging), _internal_call=True)
                write_card(self.core, staging, self.hub_model_id or str(folder))
                if is_checkpoint:
                    save_negatives(self.core, staging)
                    (folder / FREQUENCIES_FILE).unlink(missing_ok=True)  # It may be another model's.
                    mark_as_not_whole(folder)
        else:  # This process writes nothing, but may hold shards that the first one gathers.
            super().save_model(str(folder), _internal_call=True)

        if is_checkpoint:
            self.accelerator.wait_for_everyone()
        if self.args.push_to_hub and not _internal_call:
            self.push_to_hub(commit_message="Model save")

    def _save_rng_state(self, output_dir: str) -> None:
        """Wait for every process's part, since the state file that marks the checkpoint as whole is written next."""
        super()._save_rng_state(output_dir)
        self.accelerator.wait_for_everyone()

    def create_model_card(self, *, model_name: str | None = None, **details: Any) -> None:  # type: ignore[override]
        """Write the card, unless the user has edited it. Takes the stock method's keywords."""
        if self.is_world_process_zero():
            write_trainer_card(self, model_name, **details)

    def push_to_hub(  # type: ignore[override]
        self,
        commit_message: str | None = "End of training",
        blocking: bool = True,
        token: str | None = None,
        revision: str | None = None,
        private: bool | None = None,
        **kwargs: Any,
    ) -> CommitInfo | Future[CommitInfo] | None:
        """Save the model and its card in `output_dir`, and upload them after any checkpoint that is on its way."""
        self.callback_handler.on_push_begin(self.args, self.state, self.control)
        if self.hub_model_id is None:
            self.init_hf_repo(token, private)
        self.save_model(_internal_call=True)
        if not self.is_world_process_zero():
            return None
        self.create_model_card(**kwargs)
        job = queue_upload(self, output_folder(self), token, revision, commit_message=commit_message)
        return job.result() if blocking else job

    def _push_from_checkpoint(self, checkpoint_folder: str) -> None:
        """Upload in the background. The stock method would leave out the label names, and replace an edited card."""
        if self.is_world_process_zero() and self.args.hub_strategy != "end":
            push_checkpoint(self, Path(checkpoint_folder))
