"""The real Hub client against a loopback stand-in. It reads its address on import, so it runs in new processes."""

import json
import re
import threading

import pytest
from huggingface_hub import ModelCard

from hf_mixradix.hub.card import CARD_FILE
from hf_mixradix.models.saving import write_card
from tests.helpers import run_python, save_backbone, tiny_model, tokenizer
from tests.stand_in_hub import TOKEN, StandInHub

COMPLETE = {
    "README.md",
    "config.json",
    "label_names.json",
    "model.safetensors",
    "modeling_mixradix.py",
    "tokenizer.json",
}
PUSH = f"""
import pytest, torch, huggingface_hub as hub
from hf_mixradix import MixedRadixForSequenceClassification as Model
from pathlib import Path
from tests.helpers import batch, rows, tokenizer, trainer
token = {TOKEN!r}
model = Model.from_pretrained("backbone", label_names=[f"n{{i}}" for i in range(30)])
model.place_labels(rows(30, 100))
torch.save((dict(batch()), model(**batch()).logits), "expected.pt")
with pytest.raises(hub.errors.HfHubHTTPError):
    model.push_to_hub("user/model", token=token)
model.push_to_hub("user/model", token=token, tags=["extra"])
model.save_pretrained("saved", push_to_hub=True, repo_id="user/saved", token=token)
hub.upload_folder(repo_id="user/saved", folder_path="saved", path_in_repo="inner", token=token)
hub.upload_file(repo_id="user/saved", path_or_fileobj=b"Mine", path_in_repo="README.md", token=token)

options = dict(max_steps=2, save_strategy="steps", save_steps=1)
options |= dict(push_to_hub=True, hub_token=token, hub_always_push=True)
for repo in ("trained", "saved"):
    training = trainer(model, repo + "-out", rows(30, 16), rows(30, 16), hub_model_id=f"user/{{repo}}", **options)
    training.train()
    assert "label_names.json" in hub.list_repo_files(f"user/{{repo}}", token=token)
    training.evaluate()
    training.push_to_hub(dataset="jobs: [x]", license="mit")
model.push_to_hub("user/saved", token=token)
model.push_to_hub("user/model", token=token, revision="later")

Path("own").mkdir()
Path("own/README.md").write_text("Local")
Path("own/private.csv").touch()
model.save_pretrained("own", push_to_hub=True, repo_id="user/own", token=token, private=True)
model.config.save_pretrained("config", push_to_hub=True, repo_id="user/config", token=token)
tokenizer().push_to_hub("user/sharded", token=token)
model.push_to_hub("user/sharded", token=token)
model.push_to_hub("user/sharded", token=token, max_shard_size="30KB")

other = type(tokenizer())(vocab={{word: index for index, word in enumerate(["[UNK]", "[CLS]", "[SEP]", "other"])}})
model.processing_class = other
model.push_to_hub("user/model", token=token, revision="v2", subfolder="inner")
Model.from_pretrained("user/model", token=token, revision="v2", subfolder="inner").push_to_hub("user/copy", token=token)

from peft import LoraConfig, get_peft_model
adapted = Model.from_pretrained("backbone", label_names=["a", "b", "c"])
training = trainer(get_peft_model(adapted, LoraConfig(task_type="SEQ_CLS")), "lora", rows(3, 16), max_steps=1)
training.args.hub_model_id = "user/lora"
training.train()
training.push_to_hub(token=token)
torch.save(training.model.eval()(**batch()).logits, "adapted.pt")

training = trainer(model, "branch-out", None, hub_model_id="user/branch")
training.push_to_hub(token=token)
hub.create_branch("user/branch", branch="dev", token=token)
hub.upload_file(repo_id="user/branch", path_or_fileobj=b"Mine", path_in_repo="README.md", token=token, revision="dev")
training.push_to_hub(token=token, revision="dev")

training = trainer(model, "outage-out", rows(30, 16), hub_model_id="user/outage", hub_strategy="checkpoint", **options)
training.args.hub_token = "refused"
assert training.train().global_step == 2
training.args.hub_token = token
training.train()

from hf_mixradix import fit_ngrams
backbone, spelling = fit_ngrams(["chef", "教授"], hidden_size=8)
spelt = Model.from_backbone(backbone, label_names=["cook", "teacher"])
spelt.place_labels([dict(spelling("chef"), labels="cook"), dict(spelling("教授"), labels="teacher")])
spelt.processing_class = spelling
spelt.push_to_hub("user/ngrams", token=token)

small = Model.from_backbone(backbone, label_names=[f"n{{i}}" for i in range(5001)]).eval()
small.head.place_labels(torch.randn(5001, 8), torch.arange(5001))
small.processing_class = spelling
small.compress(bits=1)
small.push_to_hub("user/small", token=token)
torch.save((dict(chef := spelling(["chef"], return_tensors="pt")), small(**chef).logits), "small.pt")
"""
LOAD = f"""
import torch, transformers as tf
batch, expected = torch.load("expected.pt")
options = dict(token={TOKEN!r})
remote = tf.AutoModelForSequenceClassification.from_pretrained("user/model", trust_remote_code=True, **options)
import hf_mixradix as mr
remote.save_pretrained("again")
for loader in (tf.AutoModelForSequenceClassification, mr.MixedRadixForSequenceClassification):
    for name, extra in [("user/model", {{}}), ("user/saved", dict(subfolder="inner")), ("again", {{}})]:
        model = loader.from_pretrained(name, **options, **extra)
        assert torch.equal(model(**batch).logits, expected) and model.config.id2label[3] == "n3"
    assert not torch.equal(loader.from_pretrained("user/model", revision="later", **options)(**batch).logits, expected)
    assert torch.equal(loader.from_pretrained("user/lora", **options)(**batch).logits, torch.load("adapted.pt"))
    chef, logits = torch.load("small.pt")
    torch.testing.assert_close((small := loader.from_pretrained("user/small", **options))(**chef).logits, logits)
    assert small.config.digit_sizes and small.config.backbone_config.digit_sizes
assert tf.AutoConfig.from_pretrained("user/saved", subfolder="inner", **options).num_labels == 30
for make in (tf.pipeline, mr.pipeline):
    assert make("text-classification", model="user/model", device="cpu", **options)("w7 w30 w60")[0]["label"] == "n7"
    assert make("text-classification", model="user/lora", device="cpu", **options)("w2 w30 w60")[0]["label"] == "c"
    assert make("text-classification", model="user/ngrams", device="cpu", **options)("教授")[0]["label"] == "teacher"
"""
WITHOUT_THE_PLUGIN = """
import sys, transformers as tf
class Absent:
    def find_spec(self, name, *args):
        if name == "hf_mixradix":
            raise ModuleNotFoundError(f"No module named {name!r}")
sys.meta_path.insert(0, Absent())
tf.AutoModelForSequenceClassification.from_pretrained("saved", trust_remote_code=True)
"""


@pytest.fixture(scope="module")
def pushed(tmp_path_factory):
    folder, hub = tmp_path_factory.mktemp("hub"), StandInHub()
    save_backbone(folder / "backbone")
    hub.refuse_once.add("user/model")
    threading.Thread(target=hub.serve_forever, daemon=True).start()

    def run(script, check=True, **env):
        quiet = {
            "HF_HUB_DISABLE_XET": "1",
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "HF_HUB_OFFLINE": "0",
            "no_proxy": "127.0.0.1",
        }
        env = {
            "HF_ENDPOINT": hub.url,
            "HF_HOME": str(folder / "home"),
            "HF_HUB_CACHE": str(folder / "cache"),
            **quiet,
            **env,
        }
        return run_python("-c", script, cwd=folder, env=env, check=check, timeout=200)

    run(PUSH)
    yield hub, run
    hub.shutdown()
    hub.server_close()


def test_every_way_of_pushing_uploads_all_that_is_needed(pushed):
    commits = pushed[0].commits
    for repo in ("user/model", "user/saved", "user/trained", "user/own", "user/branch", "user/outage"):
        assert commits[repo]["main"].keys() >= COMPLETE
    assert commits["user/small"]["main"].keys() >= COMPLETE
    assert b"It is compressed" in commits["user/small"]["main"]["README.md"]
    assert commits["user/saved"]["main"]["README.md"] == b"Mine"
    card = ModelCard(commits["user/trained"]["main"]["README.md"].decode())
    assert (card.data.pipeline_tag, card.data.license) == ("text-classification", "mit")
    assert {result.metric_type for result in card.data.eval_results} >= {"accuracy", "top5_accuracy", "loss"}
    assert card.data.eval_results[0].dataset_name == "jobs: [x]"
    assert "extra" in ModelCard(commits["user/model"]["main"]["README.md"].decode()).data.tags


def test_a_push_honours_its_options_and_leaves_nothing_of_an_earlier_model(pushed):
    commits, created = pushed[0].commits, pushed[0].created
    assert not created["user/model"].keys() & {"visibility", "private"}
    assert created["user/own"]["visibility"] == "private"
    assert commits["user/own"]["main"]["README.md"] == b"Local"
    assert "private.csv" not in commits["user/own"]["main"]
    assert "label_names.json" in commits["user/config"]["main"]
    assert commits["user/branch"]["dev"]["README.md"] == b"Mine"
    assert "last-checkpoint/optimizer.pt" in commits["user/outage"]["main"]
    assert "optimizer.pt" not in commits["user/outage"]["main"]
    sharded = commits["user/sharded"]["main"]
    assert sharded.keys() & {"model.safetensors", "model.safetensors.index.json"} == {"model.safetensors.index.json"}
    assert b"30 labels" in sharded["README.md"]  # In place of the blank card that came with the tokenizer.
    assert "other" in json.loads(commits["user/copy"]["main"]["tokenizer.json"])["model"]["vocab"]


def test_every_way_of_loading_works_online_and_from_the_cache(pushed):
    commits, run = pushed[0].commits, pushed[1]
    snippet = re.search(r"```python\n(.*?)```", commits["user/model"]["main"]["README.md"].decode(), re.DOTALL)[1]
    run(LOAD)
    assert "'label': 'n" in run(LOAD + snippet, HF_HUB_OFFLINE="1").stdout


def test_without_the_plugin_the_user_is_told_what_is_missing(pushed):
    assert "not found in your environment: hf_mixradix" in pushed[1](WITHOUT_THE_PLUGIN, check=False).stderr


def test_names_stay_text_in_the_card(tmp_path):
    hostile = "<script>x</script> | [a](http://b.c) `d` **e** _h_ i__j\n# f\n---\ntags: [g] &lt;"
    model = tiny_model(label_names=[hostile, "b"], base_model_name=hostile)
    model.record_metrics({"top5_accuracy": 0.5})
    write_card(model, tmp_path, hostile + "```", dataset=hostile)
    card = ModelCard.load(tmp_path / CARD_FILE)
    assert (card.data.tags, card.data.base_model) == (["mixed-radix", "hf_mixradix"], None)
    assert card.data.eval_results[0].dataset_name == hostile
    prose, snippet, _ = card.text.split("```")
    assert not re.search(r"<script|\]\(|\*\*|\n# f|http:|`d`|_h|h_|__|x</", prose)
    assert "&amp;lt;" in prose
    assert "| top5_accuracy | 0.5 |" in prose
    assert hostile + "```" in compile(snippet.removeprefix("python"), "card", "exec").co_consts


def test_an_edited_card_is_kept_and_a_generated_one_is_renewed(tmp_path):
    tiny_model(num_labels=30).save_pretrained(tmp_path)
    tokenizer().save_pretrained(tmp_path)
    tiny_model(num_labels=40).save_pretrained(tmp_path)
    card = tmp_path / "README.md"
    assert "40 labels" in card.read_text()
    card.write_text(edited := card.read_text().replace("## Use", "## My notes"))
    tiny_model(num_labels=50).save_pretrained(tmp_path)
    assert card.read_text() == edited
