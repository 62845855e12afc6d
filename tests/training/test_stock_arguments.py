"""Every field of `TrainingArguments`, against the stock Trainer.

A stock classifier loaded as ours keeps its output layer, so both Trainers must take it to the same weights.
"""

import dataclasses

import datasets
import numpy as np
import pytest
import transformers as tf
from torch.testing import assert_close

import hf_mixradix as mr
from tests.helpers import batch, bert_config, rows, tokenizer

STEPS = {"eval_strategy": "steps", "eval_steps": 2, "save_strategy": "steps", "save_steps": 2}
SETTINGS = [
    {"per_device_train_batch_size": 5, "num_train_epochs": 1.5, "max_steps": -1, "dataloader_drop_last": True},
    {"learning_rate": 3e-3, "warmup_steps": 1, "weight_decay": 0.5, "adam_beta1": 0.5, "adam_beta2": 0.9},
    {"lr_scheduler_type": "cosine_with_min_lr", "lr_scheduler_kwargs": {"min_lr": 5e-3}, "adam_epsilon": 1e-2},
    {"lr_scheduler_type": "reduce_lr_on_plateau", "metric_for_best_model": "loss", **STEPS},
    {"optim": "sgd", "optim_args": "momentum=0.9", "max_grad_norm": 0.1},
    {"optim": "adagrad", "max_grad_norm": 0, "label_smoothing_factor": 0.3},
    {"gradient_accumulation_steps": 3, "average_tokens_across_devices": False, "seed": 7, "data_seed": 9},
    {"activation_checkpointing": True, "activation_checkpointing_kwargs": {"use_reentrant": False}, "use_cache": True},
    {"bf16": True, "bf16_full_eval": True},
    {"fp16_full_eval": True},
    {"neftune_noise_alpha": 5.0, "torch_empty_cache_steps": 1, "auto_find_batch_size": True},
    {"logging_strategy": "epoch", "logging_first_step": True, "include_num_input_tokens_seen": "non_padding"},
    {"logging_steps": 2, "logging_nan_inf_filter": False, "eval_on_start": True, "eval_delay": 3, **STEPS},
    {"per_device_eval_batch_size": 4, "eval_accumulation_steps": 1, "include_for_metrics": ["inputs", "loss"]},
    {"eval_do_concat_batches": False, "label_names": ["labels"], "remove_unused_columns": False},
    {"batch_eval_metrics": True, "eval_use_gather_object": True},
    {"prediction_loss_only": True, "train_sampling_strategy": "sequential", "dataloader_pin_memory": False},
    {"load_best_model_at_end": True, "metric_for_best_model": "loss", "greater_is_better": True, **STEPS},
    {"save_only_model": True, "save_total_limit": 1, "save_on_each_node": True, **STEPS},
    {"train_sampling_strategy": "batch_rebalance", "length_column_name": "size"},
    {"dataloader_num_workers": 1, "dataloader_prefetch_factor": 1},
    {"accelerator_config": {"split_batches": True}, "dataloader_in_order": False},
]
NOT_COMPARED = {
    "tested with the Hub": "push_to_hub hub_token hub_private_repo hub_model_id hub_strategy "
    "hub_always_push hub_revision",
    "tested with two processes, or refused": "fsdp fsdp_config deepspeed parallelism_config local_rank",
    "need a GPU, a compiler or another package": "fp16 tf32 torch_compile torch_compile_backend torch_compile_mode "
    "use_liger_kernel liger_kernel_config optim_target_modules",
    "are passed on to torch or Accelerate": "ddp_find_unused_parameters ddp_bucket_cap_mb ddp_broadcast_buffers "
    "ddp_static_graph ddp_backend ddp_timeout dataloader_multiprocessing_context dataloader_persistent_workers "
    "full_determinism",
    "never meet the model": "output_dir use_cpu log_on_each_node log_level log_level_replica disable_tqdm report_to "
    "run_name project trackio_space_id trackio_bucket_id trackio_static_space_id skip_memory_metrics do_train do_eval "
    "do_predict resume_from_checkpoint ignore_data_skip restore_callback_states_from_checkpoint enable_jit_checkpoint",
    "fails in the stock Trainer too": "debug",
    "are older names": "gradient_checkpointing gradient_checkpointing_kwargs",
}


def test_no_field_is_left_out():
    listed = {*(name for options in SETTINGS for name in options), *" ".join(NOT_COMPARED.values()).split()}
    assert {field.name for field in dataclasses.fields(tf.TrainingArguments)} <= listed


def count_inputs(prediction, compute_result=True):
    return {"rows": len(prediction.label_ids), "extras": np.sum([prediction.inputs is None, prediction.losses is None])}


@pytest.mark.parametrize("options", SETTINGS, ids=lambda options: next(iter(options)))
def test_the_result_is_the_stock_trainers(tmp_path, options):
    tf.BertForSequenceClassification(bert_config(num_labels=6, initializer_range=0.2)).save_pretrained(tmp_path)
    data = datasets.Dataset.from_list(rows(6, 24))
    results = []
    for model_class, trainer_class in (
        (tf.BertForSequenceClassification, tf.Trainer),
        (mr.MixedRadixForSequenceClassification, mr.MixedRadixTrainer),
    ):
        folder = tmp_path / trainer_class.__name__
        usual = {"max_steps": 4, "learning_rate": 1e-2, "adam_epsilon": 1e-3, "logging_steps": 1, "save_strategy": "no"}
        args = tf.TrainingArguments(folder, use_cpu=True, disable_tqdm=True, **usual | options)
        model = model_class.from_pretrained(tmp_path)
        # Stock BERT takes a batch's label count and ignores it, which would multiply an accumulated loss.
        model.accepts_loss_kwargs = trainer_class is mr.MixedRadixTrainer
        training = trainer_class(model, args, None, data, data, tokenizer(), compute_metrics=count_inputs)
        training.train()
        training.evaluate()
        scores = model.float().eval()(**batch()).logits.log_softmax(1)
        results.append((scores, training.state.log_history, sorted(path.name for path in folder.iterdir())))

    (expected, stock_log, stock_files), (scores, log, files) = results
    tolerance = 0.05 if any(name.endswith("full_eval") for name in options) else 1e-3
    assert_close(scores, expected, atol=tolerance, rtol=0)
    assert files == stock_files
    for ours, stock in zip(log, stock_log, strict=True):
        same = [name for name in stock if not name.endswith(("time", "second", "flos"))]
        assert {name: ours[name] for name in same} == pytest.approx({name: stock[name] for name in same}, tolerance)
