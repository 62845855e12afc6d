import copy

import pytest
import torch
import transformers as tf
from torch.testing import assert_close

import hf_mixradix as mr
from benchmarks.coverage import TASKS, example_inputs, tiny_config
from tests.helpers import arguments, bert_config, rows, text_of, tokenizer

VOCABULARY = 4000


def language_model(model_type="gpt2", **options):
    config = tiny_config(model_type)
    config.update({"vocab_size": VOCABULARY, "pad_token_id": 0, "initializer_range": 0.3, **options})
    return tf.AutoModelForCausalLM.from_config(config).eval()


def convert(flat):
    return mr.from_flat(flat, torch.randint(VOCABULARY, (64, 32)).split(8), agreement=0.5, progress=False)


@pytest.mark.parametrize(
    ("task", "model_type"),
    [
        *(("sequence", name) for name in ("distilbert", "roberta", "gpt2", "bart")),
        ("token", "bert"),
        ("image", "vit"),
        ("audio", "wav2vec2"),
    ],
)
def test_classifiers_keep_their_scores_both_ways(tmp_path, task, model_type):
    config = tiny_config(model_type)
    config.id2label = {index: f"n{index}" for index in range(12)}
    auto = TASKS[task].auto_model
    flat = auto.from_config(config).eval()
    inputs = next(example_inputs(task, config, flat.main_input_name))
    before, expected = copy.deepcopy(flat.state_dict()), flat(**inputs).logits
    mr.from_flat(flat, [inputs], progress=False).save_pretrained(tmp_path / "ours")
    assert_close(flat.state_dict(), before, atol=0, rtol=0)

    converted = auto.from_pretrained(tmp_path / "ours")
    assert isinstance(converted, TASKS[task])
    assert_close(converted(**inputs).logits, expected.log_softmax(-1))
    mr.to_flat(converted).save_pretrained(tmp_path / "stock")
    back = auto.from_pretrained(tmp_path / "stock")
    assert (type(back), back.config.id2label[11]) == (type(flat), "n11")
    assert_close(back(**inputs).logits, expected)


def test_the_reported_agreement_holds_on_new_inputs_and_too_little_data_is_said():
    flat = tf.BertForSequenceClassification(bert_config(num_labels=VOCABULARY, initializer_range=0.2)).eval()
    texts = [text_of(label, 0) for label in range(0, 9000, 3)]
    converted = mr.from_flat(flat, texts, tokenizer=tokenizer(), agreement=0.95, progress=False)
    report, inputs = (
        converted.conversion_report,
        tokenizer()([text_of(label, 0) for label in range(1, 9000, 9)], return_tensors="pt"),
    )
    assert report.warning is None
    assert report.agreement >= 0.95
    assert converted.head.plan.search_pays(report.beam_width)
    assert (converted(**inputs, top_k=1).top_labels[:, 0] == flat(**inputs).logits.argmax(1)).float().mean() > 0.92

    scarce = mr.from_flat(flat, rows(VOCABULARY, 100), progress=False)
    assert "Too little calibration data" in str(scarce.conversion_report)
    assert torch.equal(scarce(**inputs, top_k=1).top_labels[:, 0], flat(**inputs).logits.argmax(1))
    with pytest.raises(ValueError, match="too little calibration data"):
        mr.from_flat(flat, rows(VOCABULARY, 10), progress=False)


def test_what_cannot_be_converted_says_why():
    with pytest.raises(ValueError, match="scaled, capped"):
        convert(language_model("gemma2", final_logit_softcapping=1.0))
    with pytest.raises(ValueError, match="takes a stock"):
        mr.from_flat(tf.BertModel(bert_config()), rows(5, 5))
    with pytest.raises(ValueError, match="one label"):
        mr.from_flat(
            tf.BertForSequenceClassification(bert_config(problem_type="multi_label_classification")), rows(2, 5)
        )
    with pytest.raises(ValueError, match="no stock class"):
        mr.to_flat(mr.MixedRadixForSequenceClassification.from_backbone(tf.BertModel(bert_config()), num_labels=5))


@pytest.mark.parametrize("model_type", ["gpt2", "llama"])
class TestLanguageModels:
    def test_perplexity_ties_and_saving(self, tmp_path, model_type):
        flat, ids = language_model(model_type), torch.randint(VOCABULARY, (2, 9))
        convert(flat).save_pretrained(tmp_path / "ours")
        flat.save_pretrained(tmp_path / "flat")
        sizes = [(tmp_path / name / "model.safetensors").stat().st_size for name in ("ours", "flat")]
        assert sizes[0] < sizes[1] + 4 * 32 * VOCABULARY / 2
        saved = tf.AutoModelForCausalLM.from_pretrained(tmp_path / "ours")
        for model in (saved, mr.MixedRadixForCausalLM.from_pretrained(tmp_path / "flat")):
            assert_close(model(ids, labels=ids).loss, flat(ids, labels=ids).loss)
            assert (model.head.scorer.rows.weight is model.get_input_embeddings().weight) == (model_type == "gpt2")
        mr.to_flat(saved).save_pretrained(tmp_path / "back")
        assert_close(tf.AutoModelForCausalLM.from_pretrained(tmp_path / "back").state_dict(), flat.state_dict())

    @pytest.mark.parametrize(
        "options",
        [
            {},
            {"do_sample": True},
            {"num_beams": 3},
            {"use_cache": False},
            {"cache_implementation": "static"},
            {"repetition_penalty": 1.5},
        ],
    )
    def test_generation_with_every_token_scored_is_the_originals(self, model_type, options):
        flat = language_model(model_type)
        converted, prompts = convert(flat), torch.tensor([[0, 0, 5, 6], [7, 8, 9, 10]])
        converted.head.beam_width, outputs = VOCABULARY, []
        for model in (flat, converted):
            torch.manual_seed(1)
            outputs.append(model.generate(prompts, attention_mask=(prompts > 0).long(), max_new_tokens=6, **options))
        assert torch.equal(*outputs)

    @pytest.mark.parametrize("options", [{}, {"do_sample": True, "top_k": 7, "temperature": 2.0, "min_new_tokens": 4}])
    def test_generation_through_the_search_is_the_originals(self, model_type, options, monkeypatch):
        flat, prompts = language_model(model_type, vocab_size=6000), torch.tensor([[5, 6, 7], [8, 9, 10]])
        converted, outputs = convert(flat), []
        monkeypatch.setattr(converted.head.scorer.rows, "forward", None)
        for model in (flat, converted):
            torch.manual_seed(1)
            outputs.append(model.generate(prompts, max_new_tokens=12, **options))
        assert torch.equal(*outputs)

    def test_every_token_is_scored_where_a_setting_may_need_it(self, model_type):
        flat = language_model(model_type)
        converted, prompt = convert(flat), torch.tensor([[5, 6, 7]])
        converted.head.beam_width = 4
        settings = {"max_new_tokens": 3, "return_dict_in_generate": True}
        for options, name in [
            ({"output_logits": True}, "logits"),
            ({"num_beams": 3, "output_scores": True}, "sequences_scores"),
        ]:
            assert_close(*(model.generate(prompt, **settings, **options)[name] for model in (converted, flat)))
        left_out = int(flat(prompt).logits[0, -1].argmin())
        for options in ({"prefix_allowed_tokens_fn": lambda *_: [left_out]}, {"sequence_bias": [[[left_out], 100.0]]}):
            assert converted.generate(prompt, max_new_tokens=1, **options)[0, -1] == left_out


def test_a_language_model_calibrates_itself_streams_and_serves(tmp_path):
    config = tf.GPT2Config(
        vocab_size=2100, n_positions=16, n_embd=8, n_layer=1, n_head=1, eos_token_id=3, bos_token_id=2
    )
    converted = mr.from_flat(tf.GPT2LMHeadModel(config), agreement=0.9, progress=False)
    assert converted.conversion_report.held_out > 1000
    streamer = tf.TextIteratorStreamer(tokenizer())
    output = converted.generate(
        torch.tensor([[5, 6]]), max_new_tokens=3, streamer=streamer, suppress_tokens=list(range(90, 2100))
    )
    assert "".join(streamer) == tokenizer().decode(output[0])
    converted.save_pretrained(tmp_path)
    tokenizer().save_pretrained(tmp_path)
    served = mr.pipeline("text-generation", model=str(tmp_path), device="cpu")
    assert served("w1 w2", max_new_tokens=3)[0]["generated_text"].startswith("w1 w2")


def test_fine_tuning_lowers_the_exact_loss_without_dense_logits(tmp_path, monkeypatch):
    model = mr.MixedRadixForCausalLM.from_backbone(language_model(initializer_range=0.02))
    data = [
        {"input_ids": ids, "labels": ids}
        for ids in (torch.arange(16) * 7 + torch.arange(64)[:, None] % 8 * 200).tolist()
    ]
    args = arguments(tmp_path, max_steps=120, learning_rate=1e-2, settle_beam=False)
    model.place_labels(data, progress=False)
    training = mr.MixedRadixTrainer(model, args, train_dataset=data, eval_dataset=data)
    before = training.evaluate()["eval_loss"]
    with monkeypatch.context() as patch:
        patch.setattr(model.head.scorer, "log_probs", None)
        training.train()
    after = training.evaluate()
    assert after["eval_loss"] < before / 4
    assert after["eval_accuracy"] > 0.9
    assert model.head.scorer.rows.weight is model.get_input_embeddings().weight
