"""Whole runs on the device that the Trainer picks, each in a new process: determinism is set before CUDA starts."""

import sys
from pathlib import Path

import torch
import transformers as tf
from peft import LoraConfig, get_peft_model
from torch.testing import assert_close

from hf_mixradix import MixedRadixForSequenceClassification as Model
from tests.helpers import batch, rows, run_python, save_backbone, trainer


def resume(folder):
    """Under deterministic algorithms, a resumed run ends bit for bit as an unbroken one."""
    tf.enable_full_determinism(0)
    for name, count, options in [("tree", 4000, {}), ("chain", 360, {"label_order": "circular"})]:
        states = []
        for checkpoint in (None, str(folder / name / "checkpoint-4")):
            model = Model.from_pretrained(save_backbone(folder), num_labels=count, hidden_dropout_prob=0.1, **options)
            settings = {"max_steps": 10, "save_strategy": "steps", "save_steps": 4, "full_determinism": True}
            trainer(model, folder / name, rows(count, 40), use_cpu=False, **settings).train(checkpoint)
            states.append(model.state_dict())
        assert_close(*states, atol=0, rtol=0)


def adapter(folder):
    """An adapter trained on the device gives the same answers in a new process, under each `device_map`."""
    base = Model.from_pretrained(save_backbone(folder / "backbone"), num_labels=4000)
    model = get_peft_model(base, LoraConfig(task_type="SEQ_CLS", target_modules="all-linear"))
    training = trainer(model, folder / "adapter", rows(4000, 64), use_cpu=False, max_steps=6, learning_rate=1e-3)
    training.train()
    training.save_model()
    with torch.no_grad():
        torch.save(model.eval()(**batch().to(model.device)).logits.cpu(), folder / "expected.pt")
    run_python(__file__, "reload", folder)


@torch.no_grad()
def reload(folder):
    device, expected = torch.accelerator.current_accelerator(True) or "cpu", torch.load(folder / "expected.pt")
    Model.from_pretrained(folder / "adapter").merge_and_unload().save_pretrained(folder / "merged")
    apart = [
        {"backbone": one, "classifier": other, "names_check": other}
        for one, other in [(device, "cpu"), ("cpu", device)]
    ]
    for name, device_map in [("adapter", device), ("adapter", "auto"), *(("merged", each) for each in apart)]:
        model = tf.AutoModelForSequenceClassification.from_pretrained(folder / name, device_map=device_map)
        inputs = batch().to(device)
        assert_close(model(**inputs).logits.cpu(), expected, atol=2e-3, rtol=1e-3)
        assert torch.equal(model(**inputs, top_k=1).top_labels[:, 0].cpu(), expected.argmax(1))


if __name__ == "__main__":
    {"resume": resume, "adapter": adapter, "reload": reload}[sys.argv[1]](Path(sys.argv[2]))
