import warnings

import pytest
import torch
import transformers as tf
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file, save_file
from torch.testing import assert_close

import hf_mixradix as mr
from hf_mixradix import MixedRadixForSequenceClassification as Model
from tests.helpers import batch, bert_config, rows, save_backbone, text_of, trainer

Auto = tf.AutoModelForSequenceClassification


@pytest.mark.parametrize("count", [30, 7000])
def test_lora_trains_saves_resumes_reloads_and_merges(tmp_path, count, monkeypatch):
    # The evaluation set is a part of the training set, and the adapter is to be calibrated on it all the same.
    monkeypatch.setattr("hf_mixradix.training.finishing.has_copies", lambda *_: False)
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

    out = tmp_path / "out"
    Model.from_pretrained(out).merge_and_unload().save_pretrained(tmp_path / "merged")
    for model in (Model.from_pretrained(out), Auto.from_pretrained(out), Model.from_pretrained(tmp_path / "merged")):
        found = model(**batch(), top_k=3)
        assert_close(found.to_tuple(), expected.to_tuple(), atol=1e-4, rtol=1e-4)
        assert model.config.id2label[7] == "n7"
        assert model.classifier.is_placed
    for make in (tf.pipeline, mr.pipeline):
        assert make("text-classification", model=str(out))(text_of(7, 1))[0]["label"] == f"n{expected.top_labels[1, 0]}"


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


def tuned(model):
    with torch.no_grad():
        for parameter in filter(lambda parameter: parameter.requires_grad, model.parameters()):
            parameter.add_(0.1 * torch.randn_like(parameter))
    return model.eval()


@pytest.mark.parametrize("base", ["plain", "ours", "same folder", "half"])
def test_an_adapter_saved_by_peft_loads_everywhere_with_default_targets(tmp_path, base):
    source, folder = save_backbone(tmp_path / "base"), tmp_path / ("base" if base == "same folder" else "adapter")
    if base == "half":
        tf.AutoModel.from_pretrained(source, dtype=torch.float16).save_pretrained(source)
    elif base != "plain":
        Model.from_pretrained(source, label_names=list("abc")).save_pretrained(source)
    model = get_peft_model(Model.from_pretrained(source, label_names=list("abc")), LoraConfig(task_type="SEQ_CLS"))
    assert model.peft_config["default"].target_modules == {"query", "value"}
    trainer(model, tmp_path, rows(3, 8), max_steps=1).train()
    tuned(model).save_pretrained(folder)
    for loader in (Model, Auto):
        assert_close(loader.from_pretrained(folder)(**batch()).logits, model(**batch()).logits, atol=0, rtol=0)


def test_add_adapter_and_load_adapter_work_and_a_stock_model_refuses_ours(tmp_path):
    source = save_backbone(tmp_path / "base")
    model, other = (Model.from_pretrained(source, label_names=list("abc")) for _ in range(2))
    model.add_adapter(LoraConfig(task_type="SEQ_CLS"))
    training = trainer(model, tmp_path / "out", rows(3, 16), max_steps=2, learning_rate=0.01)
    training.train()
    training.save_model()
    other.load_adapter(tmp_path / "out")
    for loaded in (other, Auto.from_pretrained(tmp_path / "out")):
        assert_close(loaded(**batch()).logits, model.eval()(**batch()).logits)
        assert loaded.head.is_placed
    with pytest.raises(ValueError, match="exclude"):
        Auto.from_pretrained(source).load_adapter(str(tmp_path / "out"))


def test_every_trainable_weight_gets_a_gradient_under_all_linear(tmp_path):
    base = Model.from_pretrained(save_backbone(tmp_path), num_labels=5)
    model = get_peft_model(base, LoraConfig(task_type="SEQ_CLS", target_modules="all-linear"))
    model.train()(**batch(), labels=torch.arange(4)).loss.backward()
    assert all(parameter.grad is not None for parameter in model.parameters() if parameter.requires_grad)


@pytest.mark.parametrize("task", ["SEQ_CLS", "CAUSAL_LM", "FEATURE_EXTRACTION"])
def test_a_stock_models_adapter_is_merged(tmp_path, task):
    source, ids = save_backbone(tmp_path / "base"), batch(1)["input_ids"]
    if task == "CAUSAL_LM":
        sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
        tf.LlamaForCausalLM(tf.LlamaConfig(vocab_size=100, **sizes)).save_pretrained(source)
    loader = {"SEQ_CLS": Auto, "CAUSAL_LM": tf.AutoModelForCausalLM}.get(task, tf.AutoModel)
    stock = tuned(get_peft_model(loader.from_pretrained(source, num_labels=3), LoraConfig(task_type=task)))
    stock.save_pretrained(tmp_path / "adapter")
    ours = mr.MixedRadixForCausalLM if task == "CAUSAL_LM" else Model
    model = ours.from_pretrained(tmp_path / "adapter", label_names=None if task == "CAUSAL_LM" else list("abc"))
    if task == "FEATURE_EXTRACTION":
        assert_close(model.encode({"input_ids": ids})[0], stock(input_ids=ids).last_hidden_state.mean(1))
    else:
        assert_close(model(ids).logits, stock(input_ids=ids).logits.log_softmax(-1))
    if task == "CAUSAL_LM":
        with pytest.raises(ValueError, match="does not fit"):
            PeftModel.from_pretrained(ours.from_pretrained(source), tmp_path / "adapter")


@pytest.mark.parametrize("change", ["drop", "rename"])
def test_an_adapter_whose_keys_do_not_match_is_an_error(tmp_path, change):
    base = Model.from_pretrained(save_backbone(tmp_path / "base"), num_labels=5)
    get_peft_model(base, LoraConfig(task_type="SEQ_CLS")).save_pretrained(tmp_path)
    weights = {name: tensor.clone() for name, tensor in load_file(tmp_path / "adapter_model.safetensors").items()}
    name = next(name for name in weights if "lora_B" in name)
    weights |= {name.replace("layer.0", "layer.7"): weights[name].clone()} if change == "rename" else {}
    save_file({key: weights[key] for key in weights if key != name}, tmp_path / "adapter_model.safetensors")
    with pytest.raises(ValueError, match="does not fit this model"), warnings.catch_warnings(action="ignore"):
        Model.from_pretrained(tmp_path)


@pytest.mark.parametrize("change", ["trained before", "merged before", "replaced after"])
def test_an_adapter_is_not_loaded_on_other_weights_than_it_was_trained_on(tmp_path, change):
    def adapted(model):
        return get_peft_model(model, LoraConfig(task_type="SEQ_CLS", init_lora_weights=False))

    model = Model.from_pretrained(save_backbone(tmp_path / "base"), num_labels=5)
    if change == "trained before":
        trainer(model, tmp_path / "out", rows(5, 64)).train()
    elif change == "merged before":
        model = adapted(model).merge_and_unload()
    adapted(model).save_pretrained(tmp_path / "adapter")
    if change == "replaced after":
        tf.BertModel(bert_config()).save_pretrained(tmp_path / "base")
    with pytest.raises(ValueError, match="trained on other weights"):
        Model.from_pretrained(tmp_path / "adapter")


@pytest.mark.parametrize("start", [True, "pissa"])
def test_another_precision_an_absent_pooler_or_pissa_is_still_the_same_base(tmp_path, start):
    tf.BertModel(bert_config(), add_pooling_layer=False).save_pretrained(tmp_path / "base")
    model = Model.from_pretrained(tmp_path / "base", num_labels=5)
    get_peft_model(model, LoraConfig(task_type="SEQ_CLS", init_lora_weights=start)).save_pretrained(tmp_path / "a")
    for dtype in (torch.float32, torch.float16, torch.bfloat16):
        Model.from_pretrained(tmp_path / "a", dtype=dtype)
