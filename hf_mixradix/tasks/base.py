"""The methods that every task class offers: loading, saving, pushing, and fitting the head to data."""

import copy
import logging
import os
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import torch
import torch.distributed as dist
from torch import Tensor
from transformers import PreTrainedModel

from ..backbones.batches import Collator, is_read_once, own_values, row_count, shuffled_rows
from ..backbones.ngrams.model import NgramModel
from ..fitting.calibration import calibrate, current_calibration, decider
from ..fitting.collator import LabelCollator
from ..fitting.compression import CompressionReport, compress
from ..fitting.corrections import update
from ..fitting.decisions import Calibration
from ..fitting.hybrid import fit_beside
from ..fitting.label_texts import LabelTexts, blend_label_texts, with_texts
from ..fitting.new_labels import add_labels, remove_labels
from ..fitting.sampling import MAX_SAMPLE_VALUES, DatasetEncoder, check_class_names
from ..heads.digit_sizes import MAX_LOSS
from ..heads.settle import BeamReport
from ..heads.torch_utils import evaluating
from ..hub.adapters import DESCRIPTION, SavedAdapter, check_all_loaded
from ..hub.base_sample import sample_base
from ..hub.files import HUB_OPTIONS
from ..hub.staging import destination, staged
from ..models.adapters import check_description, describe_saved_heads, refuse_foreign_weights, save_config_with_adapters
from ..models.checkpoint import check_weight_files
from ..models.loading import load, with_new_head
from ..models.network import MixedRadixNetwork
from ..models.saving import push_saved, write_card, write_shim

logger = logging.getLogger(__name__)

BEAM_SAMPLE = 2048
"""Examples that a beam is settled on."""
PUSH_OPTIONS = (
    "repo_id",
    "token",
    "private",
    "revision",
    "subfolder",
    "commit_message",
    "commit_description",
    "create_pr",
)


class MixedRadixModel(MixedRadixNetwork):
    """The base of the task classes."""

    texts_read: LabelTexts | None = None

    @classmethod
    def from_pretrained(cls, pretrained_model_name_or_path: Any, *args: Any, **kwargs: Any) -> Any:
        """Load a saved mixed-radix model, a PEFT adapter of one, or a plain backbone that gets a new head.

        A trained stock classifier keeps its labels and scores, unless you give labels or ask for another head.
        """
        return load(cls, pretrained_model_name_or_path, *args, **kwargs)

    def with_new_head(self, **options: Any) -> Self:
        """Return a model that shares this one's backbone and pooling, and has an untrained head.

        Args:
            **options: As for `from_backbone`. The labels stay unless others are given; the head's options do not.
        """
        return with_new_head(self, **options)

    @staticmethod
    def _load_pretrained_model(
        model: Any, state_dict: Any, checkpoint_files: Any, load_config: Any, *args: Any, **kwargs: Any
    ) -> Any:
        if checkpoint_files and not load_config.is_quantized:
            check_weight_files(model, checkpoint_files)
        return PreTrainedModel._load_pretrained_model(model, state_dict, checkpoint_files, load_config, *args, **kwargs)

    def __setattr__(self, name: str, value: Any) -> None:
        """Notice PEFT, which replaces `classifier` by a wrapper, and sets `peft_config` when it is done."""
        if name == "classifier":
            describe_saved_heads(value, self.config, getattr(self, "base_sample", {}))
        elif name == "peft_config":
            save_config_with_adapters(self, value)
            self.base_sample.clear()
            self.base_sample.update(sample_base(self.backbone, value.values()))
            self.freeze_unused()
            self.register_load_state_dict_pre_hook(refuse_foreign_weights)
        super().__setattr__(name, value)

    def add_adapter(self, adapter_config: Any, adapter_name: str | None = None) -> None:
        """As the stock method; a classification task also trains and saves the head, as under `get_peft_model`."""
        if getattr(adapter_config, "task_type", None) in ("SEQ_CLS", "TOKEN_CLS"):
            adapter_config = copy.copy(adapter_config)
            adapter_config.modules_to_save = sorted({*(adapter_config.modules_to_save or ()), "classifier"})
        super().add_adapter(adapter_config, adapter_name)
        self.freeze_unused()

    def load_adapter(self, peft_model_id: Any = None, *args: Any, **options: Any) -> Any:
        """As the stock method, but an adapter that does not fit is an error."""
        if options.get("adapter_state_dict") is None:
            hub = options.get("adapter_kwargs") or {}
            adapter = SavedAdapter(str(peft_model_id), **{name: hub.get(name) for name in HUB_OPTIONS})
            options = {"peft_config": adapter.config, **options, "adapter_state_dict": adapter.weights}
        weights = options["adapter_state_dict"] = dict(options["adapter_state_dict"])
        for name in [name for name in weights if name.endswith(f"classifier.{DESCRIPTION}")]:
            check_description(self.config, weights[name])
            weights[name] = weights[name].new_zeros(1)  # The size of the buffer that holds its place.
        info = super().load_adapter(peft_model_id, *args, **options)
        check_all_loaded(info.missing_keys, info.unexpected_keys, peft_model_id)
        self.head.check_loaded(f"the adapter {peft_model_id}")
        return info

    def save_pretrained(
        self,
        save_directory: str | os.PathLike[str],
        is_main_process: bool = True,
        state_dict: dict[str, Tensor] | None = None,
        push_to_hub: bool = False,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        """Save the weights, config, label names and card, all or nothing. Takes the stock method's arguments."""
        self.head.prepare_to_save()
        if self.config.calibration and self.calibration is None:
            logger.warning("The weights have changed since calibrate, so the model is saved without its thresholds.")
            self.config.calibration = None
        self.sync_config()
        folder, hub = Path(save_directory), {name: kwargs.pop(name) for name in PUSH_OPTIONS if name in kwargs}
        # Under their original names, some backbones' weights are silently skipped when the Trainer resumes.
        kwargs["save_original_format"] = False
        if not self.should_save_on_this_rank(is_main_process):  # It may still hold shards that the first one gathers.
            return super().save_pretrained(folder, is_main_process, state_dict, False, *args, **kwargs)
        with staged(folder) as staging:
            write_shim(type(self), self.config, staging)
            write_card(self, staging, str(destination(folder)))
            super().save_pretrained(staging, is_main_process, state_dict, False, *args, **kwargs)
            files = os.listdir(staging)
        return push_saved(self, folder, files, **{"repo_id": folder.resolve().name, **hub}) if push_to_hub else None

    def push_to_hub(self, repo_id: str, *, tags: list[str] | None = None, **options: Any) -> Any:
        """Upload the model, label names, card, and tokenizer or processor. Takes the stock keywords and `subfolder`."""
        if unknown := options.keys() - {*PUSH_OPTIONS, "max_shard_size"}:
            raise TypeError(f"push_to_hub got unexpected keyword arguments: {', '.join(sorted(unknown))}")
        self.add_model_tags(tags or [])
        with tempfile.TemporaryDirectory() as folder:
            return self.save_pretrained(folder, push_to_hub=True, repo_id=repo_id, **options)

    @classmethod
    def register_for_auto_class(cls, auto_class: Any = None) -> None:
        """Do nothing: Transformers would copy this source file into every saved model."""

    def place_labels(
        self,
        dataset: Any = None,
        data_collator: Collator | None = None,
        *,
        batch_size: int = 32,
        progress: bool = True,
        restart: bool | None = None,
    ) -> None:
        """Place the labels from a bounded sample of the data, as `MixedRadixTrainer` does before its first step.

        With several processes, call it on all of them.

        Args:
            dataset: Labelled model inputs: a data set, a list of rows, a stream or a DataLoader. A model with
                `label_texts` needs none: it can then predict from those alone.
            data_collator: Makes a batch from rows. The default pads on the right.
            restart: See the head's `place_labels`.
        """
        self.sync_config()
        if alone := self.reads_label_texts and (dataset is None or row_count(dataset) == 0):
            dataset, data_collator = [{"input_ids": row} for row in LabelTexts.of(self).rows], None
        elif dataset is None:
            raise ValueError("place_labels needs a dataset, unless the model has label_texts to read")
        sampler, head, shared = (
            DatasetEncoder(self, data_collator, batch_size, progress),
            self.head,
            dist.is_initialized(),
        )
        if shared and isinstance(self.backbone, NgramModel):
            self.backbone.table.broadcast()
        if not head.adopted and (not head.is_trained if restart is None else restart):
            sampler.estimate_batch_norm(dataset)
        if not head.is_trained or restart:
            fit_beside(self, dataset, data_collator, batch_size)
        sample: Any = (None, None, None) if alone else sampler.labelled(dataset)
        features, labels, counts = sample
        if hasattr(head, "label_counts") and counts is not None:
            head.label_counts.copy_(counts.to(head.device).maximum(head.label_counts))
        counts = None if counts is None else counts[:-1]
        if self.reads_label_texts and (alone or (not head.is_trained if restart is None else restart)):
            features, labels, counts = with_texts(self, features, labels, counts)
        # Rows that were trained without routing may need any beam, so some examples are kept to measure it.
        held = min(BEAM_SAMPLE, len(labels) // 8) if head.is_trained and head.plan.routed and not restart else 0
        if not shared or dist.get_rank() == 0:
            order = torch.randperm(len(labels), generator=torch.Generator().manual_seed(0)) if held else None
            fit = slice(None) if order is None else order[held:]
            head.place_labels(features[fit], labels[fit], counts=counts, restart=restart)
            if order is not None:
                head.settle_beam(features[order[:held]], least=head.plan.default_beam)
        if shared:
            head.broadcast()
        self.results = {}

    def text_features(self, inputs: Mapping[str, Any], labels: Tensor) -> tuple[Tensor, Tensor]:
        return LabelTexts.of(self).for_step(self, inputs, labels)

    def blend_label_texts(
        self, dataset: Any, held_out: Any = None, data_collator: Collator | None = None, *, batch_size: int = 32
    ) -> None:
        """Put the labels' texts into the trained rows, as `MixedRadixTrainer` does after its last step.

        With several processes, call it on all of them.

        Args:
            dataset: The training rows, which say how many examples each label had.
            held_out: Labelled rows that training did not see, on which the texts' share is chosen.
        """
        blend_label_texts(DatasetEncoder(self, data_collator, batch_size, progress=False), dataset, held_out)

    def settle_beam(
        self, dataset: Any, data_collator: Collator | None = None, *, batch_size: int = 32, **options: Any
    ) -> BeamReport:
        """Choose the prediction beam on inputs not used in training. `options` are the head's `settle_beam`'s."""
        sampler = DatasetEncoder(self, data_collator, batch_size, progress=False)
        features, _ = sampler.features(shuffled_rows(dataset, BEAM_SAMPLE), 4 * BEAM_SAMPLE, "Settling the beam")
        return self.head.settle_beam(features, **options)

    def calibrate(
        self,
        held_out: Any,
        data_collator: Collator | None = None,
        *,
        others: Any = None,
        repeats: Any = None,
        confidence: float = 0.95,
        batch_size: int = 32,
    ) -> Calibration:
        """Make a tree's scores true probabilities, and find the thresholds for `decide`. Both are saved.

        With several processes, call it on all of them.

        Args:
            held_out: Labelled rows that training did not see, drawn as new inputs will be.
            others: Unlabelled rows from the same draw for which every label is wrong, as when the model lacks theirs.
            repeats: Labelled rows with inputs that training saw, if `held_out` has none and such will come. A promise
                must then hold both with and without them.
            confidence: The chance that a promised precision holds.
        """
        found = calibrate(
            DatasetEncoder(self, data_collator, batch_size, progress=False), held_out, others, repeats, confidence
        )
        self.config.calibration = found.to_dict()
        return found

    @property
    def calibration(self) -> Calibration | None:
        """What `calibrate` found; None if it was not called, or if the weights or labels have changed since."""
        return current_calibration(self)

    @torch.no_grad()
    def decide(self, batch: Mapping[str, Any], precision: float = 0.95, back_off: bool = False) -> list[Any]:
        """Return each input's label, or for a multi-label model its labels; None where `precision` would not hold.

        Args:
            batch: Model inputs, as a tokenizer or a processor gives them.
            back_off: Where no label is sure enough, give its deepest ancestor that is.
        """
        decide = self.decider(precision, back_off)
        with evaluating(self):
            return decide(self.encode(self.backbone_inputs(batch))[0])

    def decider(self, precision: float, back_off: bool = False) -> Callable[[Tensor], list[Any]]:
        """Check that `precision` can be promised, and return a function that does `decide` for the head's inputs."""
        return decider(self, precision, back_off)

    def precompute_features(
        self, dataset: Any, data_collator: Collator | None = None, *, batch_size: int = 32, progress: bool = True
    ) -> list[dict[str, Tensor]]:
        """Run the backbone once, and return rows of `features` and `labels`, in order, that train the head alone."""
        if self.is_per_position:
            raise ValueError("precompute_features needs one label for each row, but this model has pooling='none'")
        limit = MAX_SAMPLE_VALUES // self.head.hidden_size
        too_many = f"dataset has {limit:,} rows or more, whose features would pass 4 GiB; train on the rows themselves"
        if (row_count(dataset) or 0) >= limit:
            raise ValueError(too_many)
        check_class_names(self, dataset)
        # N-grams are cheap, and are trained, so they are found again from the tokens.
        kept: dict[str, list[Tensor]] = {name: [] for name in ("sample_weights", *["input_ids"] * bool(self.ngrams))}

        def noting() -> Iterator[Any]:
            for item in dataset:
                for name in kept.keys() & item.keys() if isinstance(item, Mapping) else ():
                    kept[name] += own_values(item, name)
                yield item

        sampler = DatasetEncoder(self, data_collator, batch_size, progress, ngrams=False)
        features, labels = sampler.features(noting(), limit, "Encoding", row_count(dataset))
        if len(features) >= limit:
            raise ValueError(too_many)
        if labels is None:
            raise ValueError("precompute_features needs rows with a column named labels, label or label_ids")
        if self.ngrams and not kept["input_ids"]:
            raise ValueError("with ngrams=True, precompute_features needs rows that hold their input_ids")
        columns = {"features": features, "labels": labels} | {name: values for name, values in kept.items() if values}
        return [dict(zip(columns, values, strict=True)) for values in zip(*columns.values(), strict=True)]

    def add_labels(
        self,
        names: Sequence[str],
        dataset: Any = None,
        data_collator: Collator | None = None,
        *,
        label_texts: Any = None,
        label_parents: Any = None,
    ) -> None:
        """Add labels to a tree, after the old ones, whose ids, names and weights stay. Optimizers must be built anew.

        A name that was removed comes back, with its old id and row.

        Args:
            dataset: Examples of the new labels, labelled by name or by new id; others are passed over. A text
                model reads the text, or else the name, of a label that has no example.
            label_texts, label_parents: Lists in the order of `names`, or mappings by name.
        """
        add_labels(self, names, dataset, data_collator, label_texts, label_parents)

    def update(
        self,
        corrections: Any = None,
        data_collator: Collator | None = None,
        *,
        add: Sequence[str] = (),
        remove: Sequence[str] = (),
        batch_size: int = 32,
    ) -> None:
        """Learn from corrected rows, and add and remove labels, without the training set. Then calibrate again.

        Only the rows of their likeliest labels and of their rarer n-grams change, so little else does.
        """
        collator = data_collator and LabelCollator(data_collator, self)
        update(DatasetEncoder(self, collator, batch_size, progress=False), corrections, add, remove)

    def compress(
        self,
        held_out: Any = None,
        data_collator: Collator | None = None,
        *,
        max_loss: float = MAX_LOSS,
        bits: float | None = None,
        batch_size: int = 32,
    ) -> CompressionReport:
        """Write the label rows and any n-grams as digits, in place. The model can then predict, but not learn.

        Args:
            held_out: Labelled rows that training did not see. The size is chosen on them, and a calibrated model is
                calibrated on them again. Without them, or if it was calibrated with `others` or `repeats`, it loses
                its thresholds.
            max_loss: The share of those rows whose top label may go from right to wrong, less the reverse.
            bits: Choose the size instead: the mean for a weight of the label rows. N-grams get half as many.
        """
        calibration, collator = self.calibration, data_collator and LabelCollator(data_collator, self)
        if held_out is not None and is_read_once(held_out):
            raise ValueError("held_out is read twice, but this one can be read only once; pass a list")
        report = compress(DatasetEncoder(self, collator, batch_size, progress=False), held_out, max_loss, bits)
        self.config.calibration = None
        if calibration and held_out is not None and not calibration.extra_rows:
            self.calibrate(held_out, collator, confidence=calibration.confidence, batch_size=batch_size)
        elif calibration:
            again = f" with {' and '.join(calibration.extra_rows)}, as before" if calibration.extra_rows else ""
            logger.warning("The thresholds no longer hold, and are dropped. For new ones, call calibrate%s.", again)
        return report

    def remove_labels(self, names: Sequence[str | int]) -> None:
        """Stop a tree from ever predicting these labels. Every id and name stays, and `add_labels` brings one back."""
        remove_labels(self, names)
