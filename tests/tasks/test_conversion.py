import copy
import functools

import peft
import pytest
import torch
import transformers as tf
from torch.testing import assert_close

import hf_mixradix as mr
from benchmarks.coverage import TASKS, example_inputs, language_outcome, tiny_config
from tests.helpers import arguments, bert_config, rows, text_of, tokenizer

VOCABULARY = 4000


def language_model(model_type="gpt2", **options):
    config = tiny_config(model_type)
    config.update({"vocab_size": VOCABULARY, "pad_token_id": 0, "initializer_range": 0.3, **options})
    return tf.AutoModelForCausalLM.from_config(config).eval()


def convert(flat):
    return mr.from_flat(flat, torch.randint(VOCABULARY, (64, 32)).split(8), agreement=0.5, progress=False)


@functools.cache
def searching_pair():
    """A stock model and its conversion, with enough tokens to search among. Tests must leave them as they are."""
    torch.manual_seed(0)
    flat = language_model("llama", vocab_size=8000, num_hidden_layers=2, eos_token_id=None)
    return flat, convert(flat)


def generated(model, prompts=((5, 6, 7),), **options):
    torch.manual_seed(1)
    return model.generate(torch.tensor(prompts), **{"max_new_tokens": 5, **options})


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
    with pytest.raises(ValueError, match="its loss is not"):
        convert(language_model("bart"))
    with pytest.raises(ValueError, match="takes a stock"):
        mr.from_flat(tf.BertModel(bert_config()), rows(5, 5))
    with pytest.raises(ValueError, match="problem_type is 'regression'"):
        mr.from_flat(tf.BertForSequenceClassification(bert_config(problem_type="regression")), rows(2, 5))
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


def sure_of_the_worst(model, input_ids, logits_processor, stopping_criteria, generation_config, **inputs):
    return model(**model.prepare_inputs_for_generation(input_ids, **inputs)).logits[:, -1].argmin(1)


@pytest.mark.parametrize(
    ("options", "searches"),
    [
        ({"num_return_sequences": 2, "top_k": 9, "do_sample": True, "top_p": 0.8, "min_p": 0.01}, True),
        ({"do_sample": True, "top_k": 20, "typical_p": 0.5, "eta_cutoff": 0.01, "renormalize_logits": True}, True),
        ({"do_sample": True, "top_k": 20, "watermarking_config": tf.WatermarkingConfig()}, True),
        ({"prefill_chunk_size": 2, "cache_implementation": "static"}, True),
        ({"generation_scores": "all"}, False),
        ({"do_sample": True, "top_k": 0, "temperature": 1.5}, False),
        ({"do_sample": True, "top_k": 20, "top_h": 0.5}, False),
        ({"do_sample": True, "top_k": 20, "logits_processor": [tf.TopPLogitsWarper(0.3)]}, False),
        ({"do_sample": True, "top_k": 0, "logits_processor": [tf.TopKLogitsWarper(5, filter_value=0.0)]}, False),
        ({"guidance_scale": 3.0}, False),
        ({"prompt_lookup_num_tokens": 2}, False),
        ({"assistant_early_exit": 1}, False),
        ({"custom_generate": sure_of_the_worst}, False),
    ],
    ids=lambda value: "-".join(value) if isinstance(value, dict) else None,
)
def test_generate_searches_only_where_the_best_tokens_decide(options, searches, monkeypatch):
    (flat, converted), dense = searching_pair(), []
    rows, forward = converted.head.tree.rows, converted.head.tree.rows.forward
    monkeypatch.setattr(rows, "forward", lambda *args: dense.append(True) or forward(*args))
    found = generated(converted, **options)
    assert torch.equal(found, generated(flat, **{key: options[key] for key in options.keys() - {"generation_scores"}}))
    assert bool(dense) != searches


def test_a_minimum_length_reaches_past_every_end_token():
    flat, converted = searching_pair()
    options = {"eos_token_id": flat(torch.tensor([[5, 6, 7]])).logits[0, -1].topk(6).indices.tolist(), "min_length": 6}
    assert torch.equal(generated(converted, **options), generated(flat, **options))


def test_tied_tokens_all_stay_in_play_and_a_fixed_beam_is_not_followed():
    flat = copy.deepcopy(searching_pair()[0])
    prompts, options = [[5, 6, 7]] * 32, {"do_sample": True, "top_k": 3, "max_new_tokens": 1}
    with torch.no_grad():
        flat.lm_head.weight[100:140] = 2 * flat.lm_head.weight[generated(flat)[0, 3]]
    converted = convert(flat)
    assert torch.equal(generated(converted, prompts, **options), generated(flat, prompts, **options))
    converted.head.beam_width = 1
    assert torch.equal(generated(converted, [[9, 8], [7, 3]]), generated(flat, [[9, 8], [7, 3]]))


@pytest.mark.parametrize("options", [{}, {"do_sample": True}, {"assistant_ensemble_weight": 0.5}], ids=str)
def test_a_converted_model_is_assisted_and_assists(options):
    (flat, converted), other = searching_pair(), language_model("gpt2", vocab_size=8000)
    assert torch.equal(*(generated(model, assistant_model=other, **options) for model in (converted, flat)))
    assert torch.equal(*(generated(other, assistant_model=model, **options) for model in (converted, flat)))
    assert torch.equal(*(generated(model, assistant_model=model, **options) for model in (converted, flat)))


def test_generate_runs_hooks_once_a_step_and_takes_adapters():
    (flat, converted), calls = map(copy.deepcopy, searching_pair()), []
    for module in (converted, converted.backbone):
        module.register_forward_hook(lambda module, *_: calls.append(type(module)))
    generated(converted, max_new_tokens=1)
    assert calls == [type(flat), type(converted)]
    peft.get_peft_model(copy.deepcopy(converted), peft.LoraConfig(target_modules="all-linear"))
    texts = []
    for model in (flat, converted):
        torch.manual_seed(0)
        sizes = {"token_dim": 32, "num_layers": 2, "num_attention_heads": 2}
        tuned = peft.get_peft_model(
            model, peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3, **sizes)
        )
        texts.append(
            tuned.generate(input_ids=(ids := torch.tensor([[5, 6]])), attention_mask=ids > 0, max_new_tokens=4)
        )
    assert torch.equal(*texts)


@pytest.mark.parametrize("model_type", ["mamba", "rwkv", "falcon_h1", "bert", "mllama"])
def test_unusual_architectures_match_their_originals(model_type):
    assert language_outcome(model_type) == ("match", "")


def test_a_compiled_step_is_one_graph_with_the_originals_text():
    flat, converted = searching_pair()[0], copy.deepcopy(searching_pair()[1])
    converted.forward = torch.compile(converted.forward, backend="eager", fullgraph=True)
    assert torch.equal(*(generated(model, max_new_tokens=1) for model in (converted, flat)))


def test_the_loss_takes_shift_labels_and_adds_the_routers(tmp_path):
    flat = language_model("mixtral", vocab_size=300, output_router_logits=True, router_aux_loss_coef=1.0)
    converted, ids = mr.MixedRadixForCausalLM.from_backbone(copy.deepcopy(flat)), torch.randint(300, (2, 6))
    for options in ({"shift_labels": ids.flip(1)}, {"output_router_logits": False}, {"num_items_in_batch": 40}):
        ours, stock = (model.train()(ids, labels=ids, **options) for model in (converted, flat))
        assert_close((ours.loss, ours.aux_loss), (stock.loss, stock.aux_loss))
    routers = (model.model.layers[0].mlp.gate.weight for model in (converted.backbone, flat))
    assert_close(*map(torch.autograd.grad, (ours.loss, stock.loss), routers))
    assert converted.backbone.get_experts_implementation() == flat.get_experts_implementation()

    for routed in (True, False):
        flat.config.output_router_logits = converted.backbone.config.output_router_logits = routed
        data = [{"input_ids": row, "labels": row, "shift_labels": row.flip(0)} for row in ids]
        trainer = mr.MixedRadixTrainer(converted, arguments(tmp_path), eval_dataset=data)
        expected = flat(ids, labels=ids, shift_labels=ids.flip(1)).loss.item()
        assert trainer.evaluate()["eval_loss"] == pytest.approx(expected, rel=1e-5)


def test_the_generation_config_survives_both_ways(tmp_path):
    flat = language_model(vocab_size=300)
    flat.generation_config.update(eos_token_id=[2, 77], do_sample=True, temperature=0.6)
    mr.MixedRadixForCausalLM.from_backbone(copy.deepcopy(flat)).save_pretrained(tmp_path)
    loaded = mr.MixedRadixForCausalLM.from_pretrained(tmp_path)
    assert torch.equal(generated(loaded), generated(flat))
    back = mr.to_flat(loaded).generation_config
    assert (back.eos_token_id, back.do_sample, back.temperature) == ([2, 77], True, 0.6)


@pytest.mark.parametrize("function", ["sigmoid", "none"])
def test_a_pipeline_applies_its_function_to_the_originals_logits(function):
    flat = tf.BertForSequenceClassification(bert_config(num_labels=5, initializer_range=0.2)).eval()
    scores = [
        [found["score"] for found in mr.pipeline("text-classification", model, **options)("w1 w2", top_k=3)]
        for options in [{"tokenizer": tokenizer(), "function_to_apply": function, "device": "cpu"}]
        for model in (mr.from_flat(flat, rows(5, 4), progress=False), flat)
    ]
    assert_close(*scores, atol=1e-5, rtol=1e-5)


def test_a_language_model_calibrates_itself_streams_and_serves(tmp_path, monkeypatch):
    monkeypatch.setattr(torch.cuda, "manual_seed_all", None)  # The user's generators are not ours to seed.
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


class TestWhatIsMeantForTheStockModel:
    def test_settings_hooks_and_the_loss_options_apply(self, tmp_path):
        flat, ids = language_model("mistral", vocab_size=6000), torch.tensor([[5, 6, 0, 7, 8, 9]])
        converted = convert(flat)
        for model in (flat, converted):
            model.config.sliding_window = 2
            model.get_output_embeddings().register_forward_hook(lambda *call: call[2] - 1e4 * (torch.arange(6000) > 20))
        assert_close(converted(ids, labels=ids, ignore_index=0).loss, flat(ids, labels=ids, ignore_index=0).loss)
        assert torch.equal(*(model.generate(ids, max_new_tokens=4) for model in (converted, flat)))
        assert tf.Trainer(converted, arguments(tmp_path)).label_names == ["labels"]
        with pytest.raises(ValueError, match="has hooks"):
            convert(flat)
        with pytest.raises(ValueError, match="cannot be replaced"):
            converted.lm_head = flat.lm_head

    @pytest.mark.parametrize("options", [{"modules_to_save": ["lm_head"]}, {"trainable_token_indices": [1]}])
    def test_an_adapter_of_the_output_layer_is_refused(self, options):
        model = mr.MixedRadixForCausalLM.from_backbone(language_model("llama", tie_word_embeddings=True))
        with pytest.raises(ValueError, match="has taken that layer's place"):
            peft.get_peft_model(model, peft.LoraConfig(target_modules=["q_proj"], **options))

    def test_an_unmerged_adapter_is_not_converted_either_way(self):
        flat, ours = language_model("llama"), mr.MixedRadixForCausalLM.from_backbone(language_model("llama"))
        for model, conversion in ((flat, convert), (ours, mr.to_flat)):
            model.add_adapter(peft.LoraConfig(target_modules=["q_proj"]))
            with pytest.raises(ValueError, match="holds an adapter"):
                conversion(model)
