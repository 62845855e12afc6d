"""Runs training cases and saves each process's results. `test_distributed.py` runs it with one process and with two."""

import os
import sys
from pathlib import Path
from unittest import mock

import torch
import transformers as tf
from accelerate.state import AcceleratorState, DistributedType, PartialState
from torch.distributed.fsdp import FSDPModule
from torch.nn.parallel import DistributedDataParallel

import hf_mixradix as mr
from tests.helpers import WORDS, arguments, comparable_state, rows, tiny_model, trainer

CASES = {
    "tree": {"num_labels": 30},
    "large tree": {"num_labels": 4000},
    "large tree, warm-up": {"num_labels": 4000, "radices": [8, 8, 70]},
    "from scratch": {"num_labels": 30},
    "chained": {"num_labels": 30, "kind": "chained"},
    "independent": {"num_labels": 30, "kind": "independent", "class_weights": torch.arange(30) % 3 + 1},
    "n-grams": {"num_labels": 30},
    "hybrid features": {"num_labels": 30, "ngrams": True},
    "soft labels": {"num_labels": 2100},
    "multi-label": {"num_labels": 4000, "problem_type": "multi_label_classification"},
}
VOCABULARIES = {"rows from scratch": None, "digits from scratch": "digits"}
SHARDED = ["large tree", "chained"]

RANK = int(os.environ.get("RANK", 0))
WORLD_SIZE = int(os.environ.get("WORLD_SIZE", 1))


def allow_fsdp_on_cpus():
    """Accelerate turns FSDP into DDP on CPUs, although torch can shard there."""
    stock_init = AcceleratorState.__init__

    def init_with_fsdp(self, *args, fsdp_plugin=None, **kwargs):
        stock_init(self, *args, fsdp_plugin=fsdp_plugin, **kwargs)
        if fsdp_plugin is not None:
            self.distributed_type = DistributedType.FSDP
            PartialState().distributed_type = DistributedType.FSDP
            self.fsdp_plugin = fsdp_plugin

    AcceleratorState.__init__ = init_with_fsdp


def make_model(folder, case):
    torch.manual_seed(0)
    model_class = mr.MixedRadixForSequenceClassification
    if case == "from scratch":
        return tiny_model(**CASES[case])
    if case != "n-grams":
        return model_class.from_pretrained(folder / "backbone", **CASES[case])
    characters = [chr(0x4E00 + index) for index in range(len(WORDS))]  # Each token id is read as a character.
    backbone, _ = mr.fit_ngrams(characters, hidden_size=16, dropout=0)
    model = model_class.from_backbone(backbone, **CASES[case])
    if RANK:
        model.backbone.table.weight.data.normal_()  # The first process's weights must replace these.
    return model


def make_examples(case, num_labels):
    """43 examples leave a short last batch, and the ignored labels fall unevenly on the processes."""
    examples = rows(num_labels, 43)
    for index, example in enumerate(examples):
        if index % 8 < 3:
            example["labels"] = -100
        if case == "multi-label":
            example["labels"] = [example["labels"], 7, 9][: index % 4]
        if case == "soft labels":
            example["labels"] = soft_label(example["labels"], num_labels, is_dense=index % 8 == 7)
    return examples


def soft_label(label, num_labels, is_dense):
    """Only the second process gets the dense ones, whose gradient has every row."""
    if label == -100:
        return [-100.0] * num_labels
    probabilities = torch.full((num_labels,), 0.3 / num_labels if is_dense else 0.0)
    probabilities[label] += 0.7
    probabilities[0] += 0.0 if is_dense else 0.3
    return probabilities.tolist()


def logged_losses(training):
    entries = [entry for entry in training.state.log_history if "loss" in entry]
    return [{name: value for name, value in entry.items() if "loss" in name} for entry in entries]


def run(folder, case, resume=None, **options):
    model = make_model(folder, case)
    examples = make_examples(case, model.config.num_labels)
    training = trainer(
        model,
        folder / f"out{WORLD_SIZE}",
        examples,
        examples[:21],
        per_device_train_batch_size=8 // WORLD_SIZE,
        per_device_eval_batch_size=8,
        gradient_accumulation_steps=2,
        num_train_epochs=2,
        train_sampling_strategy="sequential",
        activation_checkpointing=case != "n-grams",
        adam_epsilon=1e-3,
        logging_steps=1,
        save_strategy="epoch",
        placement_warmup_steps=1 if "warm-up" in case else None,
        **options,
    )
    assert training.args.world_size == WORLD_SIZE
    training.evaluate()  # Evaluating first must not keep the model from being wrapped.
    # The evaluation set is a part of the training set, and the processes are to calibrate on it all the same.
    with mock.patch("hf_mixradix.training.finishing.has_copies", return_value=False):
        training.train(resume)
    is_sharded = bool(options.get("fsdp"))
    wrapper = FSDPModule if is_sharded else DistributedDataParallel
    assert isinstance(training.model_wrapped, wrapper) == (WORLD_SIZE > 1)

    logs = logged_losses(training)
    metrics = training.evaluate()
    training.save_model()
    training.accelerator.wait_for_everyone()
    saved = mr.MixedRadixForSequenceClassification.from_pretrained(training.args.output_dir)
    return {
        "weights": comparable_state(saved if is_sharded else model),
        "logs": logs,
        "metrics": {name: value for name, value in metrics.items() if name.endswith(("loss", "accuracy", "_at_5"))},
    }


def run_language_model(folder, vocabulary):
    """The processes start with different weights, of which the first one's must win."""
    torch.manual_seed(RANK)
    sizes = {"n_embd": 16, "n_layer": 1, "n_head": 2, "n_positions": 8}
    config = tf.GPT2Config(vocab_size=2500, embd_pdrop=0, resid_pdrop=0, attn_pdrop=0, **sizes)
    model = mr.MixedRadixForCausalLM.from_config(config, vocabulary=vocabulary)
    sequences = [[index * step % 2500 for step in range(3 + index % 5)] for index in range(43)]
    options = {"per_device_train_batch_size": 8 // WORLD_SIZE, "gradient_accumulation_steps": 2, "adam_epsilon": 1e-3}
    args = arguments(folder / f"lm{WORLD_SIZE}", num_train_epochs=1, train_sampling_strategy="sequential", **options)
    mr.MixedRadixTrainer(model, args, train_dataset=sequences).train()
    with torch.no_grad():
        return {"scores": model.eval()(input_ids=torch.tensor([[1, 2, 3]])).logits}


def main(folder):
    tf.logging.disable_progress_bar()
    # Each process would draw its own dropout. Hybrid features take theirs, the backbone's part too, from this default.
    mr.NgramConfig.dropout = 0
    results = {case: run(folder, case) for case in CASES}

    results |= {case: run_language_model(folder, vocabulary) for case, vocabulary in VOCABULARIES.items()}

    allow_fsdp_on_cpus()
    # One process is given what FSDP does: AdamW, and no finishing.
    options = {"row_updates": False, "settle_beam": False, "calibrate": False}
    if WORLD_SIZE > 1:
        options["fsdp"] = True
    for case in SHARDED:
        results[f"{case} with FSDP2"] = run(folder, case, **options)
    checkpoint = folder / f"out{WORLD_SIZE}/checkpoint-3"
    results["FSDP2, resumed"] = run(folder, SHARDED[-1], str(checkpoint), **options)
    torch.save(results, folder / f"{WORLD_SIZE}-{RANK}.pt")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
