"""A save is all or nothing: it is failed, and killed, at each of its writes in turn."""

import itertools
import os
import shutil
import sys

import pytest
import torch
import transformers as tf

from hf_mixradix.hub.staging import finish_saves, staged
from tests.helpers import batch, tiny_model, trainer

WRITES = {"os.rename", "os.remove", "os.rmdir", "os.mkdir"}
watchers = []
sys.addaudithook(lambda event, args: watchers and watchers[0](event, args))


class Killed(BaseException):
    """Raised at every write from then on, so that nothing can clean up."""


def interrupt(save, folder, index, error):
    """Run `save` with its `index`th write under `folder` failing. Return whether it came that far."""
    count = itertools.count()

    def watch(event, args):
        writes = event in WRITES or (event == "open" and args[2] & (os.O_WRONLY | os.O_RDWR))
        inside = writes and (str(args[0]).startswith(str(folder)) or not os.path.isabs(str(args[0])))
        if inside and ((at := next(count)) == index or (at > index and error is Killed)):
            raise error

    watchers.append(watch)
    try:
        save()
    except (OSError, Killed):
        return True
    finally:
        watchers.clear()
    return next(count) > index


def answers(model):
    return model.config.label_names, model.eval()(**batch(1)).logits.tolist()


@pytest.mark.parametrize("error", [OSError, Killed])
def test_the_old_model_or_the_new_one_is_there(tmp_path, error):
    old, new, folder = tiny_model(label_names=["a", "b"]), tiny_model(label_names=["x", "y", "z"]), tmp_path / "model"
    old.save_pretrained(tmp_path / "old", max_shard_size="30KB")
    (tmp_path / "old/notes.txt").write_text("mine")
    found = []
    for index in itertools.count():
        shutil.rmtree(folder, ignore_errors=True)
        shutil.copytree(tmp_path / "old", folder)
        reached = interrupt(lambda: new.save_pretrained(folder), folder, index, error)
        found.append(
            [answers(old), answers(new)].index(answers(tf.AutoModelForSequenceClassification.from_pretrained(folder)))
        )
        if not reached:
            break
    assert found[-1] == 1
    assert min(found.count(0), found.count(1)) > 5
    assert {path.name for path in folder.iterdir()} == {
        *("README.md", "config.json", "label_names.json", "model.safetensors", "modeling_mixradix.py", "notes.txt"),
        "fitted.json",
    }


def test_the_trainer_saves_the_tokenizer_and_the_model_together(tmp_path, monkeypatch):
    trainer(tiny_model(label_names=["a", "b"]), tmp_path, None).save_model()
    before = {path.name: path.read_bytes() for path in tmp_path.iterdir()}
    monkeypatch.setattr(torch, "save", lambda *args: os.rmdir(tmp_path / "absent"))  # The last of its writes.
    with pytest.raises(FileNotFoundError):
        trainer(tiny_model(num_labels=3), tmp_path, None).save_model()
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_what_a_killed_save_left_is_removed_and_a_running_one_is_not(tmp_path):
    (tmp_path / ".saving-killed").mkdir()
    with staged(tmp_path) as running:
        (running / "first").touch()
        with staged(tmp_path) as other:
            (other / "second").touch()
    assert sorted(os.listdir(tmp_path)) == ["first", "second"]


def test_a_plan_cannot_reach_outside_its_folder(tmp_path):
    (tmp_path / "mine").touch()
    (tmp_path / "model/.saving-x").mkdir(parents=True)
    (tmp_path / "model/.saving-x/.plan.json").write_text('{"move": [], "delete": ["../mine"]}')
    with pytest.raises(ValueError, match="outside the model"):
        finish_saves(tmp_path / "model")
    assert (tmp_path / "mine").exists()
