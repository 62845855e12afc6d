import pytest
import torch
import transformers as tf
from peft import LoraConfig, get_peft_model
from torch.testing import assert_close

from hf_mixradix import MixedRadixForSequenceClassification as Model
from tests.helpers import batch, bert_config, rows, run_python, save_backbone, trainer


@pytest.mark.parametrize("count", [30, 7000])
def test_lora_trains_saves_resumes_reloads_and_merges(tmp_path, count):
    backbone = save_backbone(tmp_path / "backbone")

    def start():
        torch.manual_seed(0)
        base = Model.from_pretrained(backbone, label_names=[f"n{index}" for index in range(count)])
        model = get_peft_model(base, LoraConfig(task_type="SEQ_CLS", target_modules="all-linear"))
        options = {"max_steps": 6, "learning_rate": 1e-3, "save_strategy": "steps", "save_steps": 3}
        return trainer(model, tmp_path / "out", rows(count, 200), rows(count, 20), **options)

    training, resumed = start(), start()
    training.train()
    assert training.evaluate()["eval_accuracy"] > 0.8
    training.save_model()
    expected = training.model.eval()(**batch(), top_k=3)
    resumed.train(resume_from_checkpoint=str(tmp_path / "out" / "checkpoint-3"))
    assert_close(resumed.model.eval()(**batch(), top_k=3).top_log_probs, expected.top_log_probs)

    torch.save((dict(batch()), expected.top_labels, expected.top_log_probs), tmp_path / "expected.pt")
    script = """
import torch
import transformers as tf
from hf_mixradix import MixedRadixForSequenceClassification as Model
batch, *expected = torch.load("expected.pt")
adapted = Model.from_pretrained("out")
Model.from_pretrained("out").merge_and_unload().save_pretrained("merged")
for model in (adapted, Model.from_pretrained("merged")):
    found = model(**batch, top_k=3)
    torch.testing.assert_close([found.top_labels, found.top_log_probs], expected, atol=1e-4, rtol=1e-4)
    assert model.config.id2label[7] == "n7" and model.classifier.is_placed
"""
    run_python("-c", script, cwd=tmp_path)


def test_a_head_is_never_silently_frozen(tmp_path):
    model = get_peft_model(
        Model.from_pretrained(save_backbone(tmp_path), num_labels=5), LoraConfig(target_modules=["query"])
    )
    with pytest.raises(ValueError, match="task_type='SEQ_CLS'"):
        model.train()(**batch(), labels=torch.arange(4))


@pytest.mark.parametrize("stock_class", [tf.BertForSequenceClassification, tf.RobertaForSequenceClassification])
def test_lora_on_a_trained_stock_classifier(tmp_path, stock_class):
    sizes = bert_config(id2label={0: "crane", 1: "crane", 2: "heron"}).to_diff_dict()
    stock_class(
        stock_class.config_class(**sizes | {"model_type": stock_class.config_class.model_type})
    ).save_pretrained(tmp_path / "stock")
    config = LoraConfig(task_type="SEQ_CLS", target_modules=["query"])
    model = get_peft_model(Model.from_pretrained(tmp_path / "stock"), config)
    before = model(**batch()).logits
    trainer(model, tmp_path, rows(3, 16), max_steps=3, learning_rate=0.01).train()
    model.eval().save_pretrained(tmp_path / "adapter")
    assert not torch.allclose(model(**batch()).logits, before, atol=1e-3)
    assert_close(Model.from_pretrained(tmp_path / "adapter")(**batch()).logits, model(**batch()).logits)
