"""Language models that train from scratch, with a row for each token or with a vocabulary of digits."""

import copy
import math
import pickle

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import transformers as tf
from torch.testing import assert_close

import hf_mixradix as mr
from tests.helpers import arguments

TOKENS = 2500
TOPICS = 10
SMALL = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
NO_ENDS = {"bos_token_id": None, "eos_token_id": None}


def gpt2(tokens=TOKENS, **options):
    no_dropout = {"embd_pdrop": 0, "resid_pdrop": 0, "attn_pdrop": 0}
    return tf.GPT2Config(vocab_size=tokens, n_embd=16, n_layer=1, n_head=2, n_positions=16, **NO_ENDS, **no_dropout)


def llama(tokens=TOKENS):
    return tf.LlamaConfig(vocab_size=tokens, **SMALL, **NO_ENDS)


def build(vocabulary, config=None):
    torch.manual_seed(0)
    return mr.MixedRadixForCausalLM.from_config(config or gpt2(), vocabulary=vocabulary)


def sequences(count, seed=0):
    """Each keeps to one topic, whose tokens have one last decimal digit and Zipf's frequencies. Half never occur."""
    generator = torch.Generator().manual_seed(seed)
    ranks = torch.multinomial(1 / torch.arange(1, TOKENS // TOPICS // 2), count * 12, True, generator=generator)
    topics = torch.randint(TOPICS, (count, 1), generator=generator)
    return [ids[: 6 + index % 7] for index, ids in enumerate((ranks.view(count, 12) * TOPICS + topics).tolist())]


def train(model, folder, data=None, resume=None, **options):
    options = {"max_steps": 30, "learning_rate": 0.02, "per_device_train_batch_size": 16, **options}
    trainer = mr.MixedRadixTrainer(model, arguments(folder, **options), train_dataset=data or sequences(400))
    trainer.train(resume)
    return trainer


@pytest.fixture(scope="module", params=[None, "digits"])
def trained(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained")
    trainer = train(build(request.param), folder, save_strategy="steps", save_steps=25)
    trainer.model.eval()
    return trainer


def scores(model, ids=((1, 11, 21), (2, 32, 12))):
    with torch.no_grad():
        return model.eval()(input_ids=torch.tensor(ids)).logits.log_softmax(-1)


def test_it_learns_far_more_than_the_counts(trained):
    test = sequences(50, seed=1)
    counts = torch.tensor([token for ids in sequences(400) for token in ids]).bincount(minlength=TOKENS) + 0.1
    counting = -(counts / counts.sum()).log()[[token for ids in test for token in ids[1:]]].mean()
    # Knowing the topic is worth log(10) = 2.3.
    assert trained.evaluate(test)["eval_loss"] < counting - 1.5


def test_a_resumed_run_ends_as_an_unbroken_one(trained, tmp_path):
    resumed = build(trained.model.config.vocabulary)
    train(resumed, tmp_path, resume=f"{trained.args.output_dir}/checkpoint-25")
    assert_close(scores(resumed), scores(trained.model), atol=0, rtol=0)


def test_saving_copying_and_pickling_keep_the_scores_and_the_tie(trained, tmp_path):
    model = trained.model
    model.save_pretrained(tmp_path)
    loaded = tf.AutoModelForCausalLM.from_pretrained(tmp_path)
    assert not loaded.config.hard_negatives
    for twin in (loaded, copy.deepcopy(model), pickle.loads(pickle.dumps(loaded))):
        assert_close(scores(twin), scores(model))
        with torch.no_grad():
            twin.head.tree.rows.weight.zero_()
        assert not twin.get_input_embeddings()(torch.tensor([3])).any()
    assert model.get_input_embeddings()(torch.tensor([3])).any()


def test_generating_and_exporting_follow_the_exact_scores(trained):
    model = trained.model
    ids = torch.tensor([[1, 11, 21], [2, 32, 12]])
    best = scores(model).topk(3)
    assert torch.equal(model.generate(ids, max_new_tokens=1)[:, -1], best.indices[:, -1, 0])
    _, tokens = mr.export_program(model, {"input_ids": ids}, top_k=3).module()(input_ids=ids)
    assert torch.equal(tokens, best.indices)


def test_the_best_unseen_tokens_and_their_metrics_equal_brute_force(trained, tmp_path):
    model = trained.model
    test = sequences(20, seed=2)
    expected = []
    for ids in test:
        log_probs = scores(model, [ids[:-1]])[0, -1]
        expected.append(log_probs.index_fill(0, torch.tensor(ids[:-1]), -math.inf).topk(10).indices)
    expected = torch.stack(expected)
    assert torch.equal(model.next_tokens([ids[:-1] for ids in test], exclude_seen=True, batch_size=8).labels, expected)

    examples = [{"input_ids": ids, "labels": [-100] * (len(ids) - 1) + ids[-1:]} for ids in test]
    metrics = mr.MixedRadixTrainer(model, arguments(tmp_path, eval_top_k=10, eval_exclude_seen=True)).evaluate(examples)
    hits = expected == torch.tensor([ids[-1:] for ids in test])
    assert hits.any()
    assert metrics["eval_recall_at_10"] == pytest.approx(hits.sum().item() / 20)
    assert metrics["eval_ndcg_at_10"] == pytest.approx((hits / torch.arange(2, 12).log2()).sum().item() / 20)


def test_a_long_history_is_cut_but_all_left_out(trained):
    history = list(range(1, 300, 10))
    best = trained.model.next_tokens([history], exclude_seen=True).labels[0]
    log_probs = scores(trained.model, [history[-16:]])[0, -1]
    assert torch.equal(best, log_probs.index_fill(0, torch.tensor(history), -math.inf).topk(10).indices)


@pytest.mark.parametrize("bad", [[[]], [[TOKENS]], [[-100]], [3], ["abc"], [[1.5]]])
def test_a_bad_sequence_is_named(trained, bad):
    with pytest.raises(ValueError, match="sequence 0"):
        trained.model.next_tokens(bad)


def test_tokens_of_one_topic_share_digits_and_no_two_share_all():
    model = build("digits")
    model.place_labels(sequences(400))
    table = model.head.tree.rows
    assert table.weight.numel() <= TOKENS * 16 / 8
    assert len(table.codes.unique(dim=0)) == TOKENS
    seen = table.is_seen.nonzero()[:, 0]
    same_digit = table.codes[seen, 0][:, None] == table.codes[seen, 0]
    assert (seen[:, None] % TOPICS == seen % TOPICS)[same_digit].float().mean() > 0.8  # By chance, 0.1.


def test_given_vectors_take_the_place_of_neighbours():
    vectors = F.one_hot(torch.arange(TOKENS) // 500).float()
    model = build("digits")
    model.place_labels(sequences(40), vectors=vectors)
    first_digits = model.head.tree.rows.codes[:, 0].view(5, 500)
    assert len(first_digits[:, 0].unique()) == 5
    assert (first_digits == first_digits[:, :1]).float().mean() > 0.9
    with pytest.raises(ValueError, match="untrained"):
        model.place_labels(sequences(40), vectors=vectors)


def test_added_tokens_leave_the_old_alone_and_start_beside_their_neighbours(tmp_path):
    model = build("digits")
    model.place_labels(sequences(400))
    before = model.head.tree.rows.read(None).detach()
    model.resize_token_embeddings(TOKENS + 2)
    model.place_labels([[*ids, TOKENS] for ids in sequences(400) if ids[0] % TOPICS == 3])
    rows = model.head.tree.rows.read(None).detach()
    assert_close(rows[:TOKENS], before)
    assert (F.normalize(rows[:100]) @ rows[TOKENS]).argmax() % TOPICS == 3
    model.save_pretrained(tmp_path)
    assert_close(scores(mr.MixedRadixForCausalLM.from_pretrained(tmp_path), [[TOKENS]]), scores(model, [[TOKENS]]))
    with pytest.raises(ValueError, match="new_num_tokens"):
        model.resize_token_embeddings(TOKENS)


@pytest.mark.parametrize(
    "config",
    [
        llama(300),
        tf.Gemma2Config(vocab_size=300, head_dim=8, num_key_value_heads=2, **SMALL),
        tf.BertConfig(vocab_size=300, is_decoder=True, **SMALL),
    ],
    ids=["untied", "scaled and capped", "with a bias"],
)
def test_other_architectures_take_digits(config, tmp_path):
    tf.AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path / "stock")
    model = mr.MixedRadixForCausalLM.from_pretrained(tmp_path / "stock", vocabulary="digits")
    assert all(300 not in weight.shape for weight in model.parameters())
    model(input_ids=torch.tensor([[1, 2, 3]]), labels=torch.tensor([[1, 2, 3]])).loss.backward()
    assert all(weight.grad is not None for weight in model.parameters())
    model.save_pretrained(tmp_path / "digits")
    assert_close(scores(mr.MixedRadixForCausalLM.from_pretrained(tmp_path / "digits")), scores(model))


def test_no_flat_table_is_allocated():
    config = tf.GPT2Config(vocab_size=2**17, n_embd=64, n_layer=1, n_head=1, n_positions=4)
    with torch.profiler.profile(profile_memory=True) as profile:
        model = build("digits", config)
    assert max(event.self_cpu_memory_usage for event in profile.events()) < 2**17 * 64
    assert not any(tensor.is_meta for tensor in (*model.parameters(), *model.buffers()))


def test_a_trained_table_is_never_started_again_or_replaced(trained, tmp_path):
    model = copy.deepcopy(trained.model)
    train(model, tmp_path, data=sequences(400)[:200], max_steps=1, learning_rate=0)
    assert_close(scores(model), scores(trained.model))
    if model.config.vocabulary:
        return
    stock = mr.to_flat(model)
    converted = mr.MixedRadixForCausalLM.from_backbone(copy.deepcopy(stock))
    converted.place_labels([{"input_ids": ids} for ids in sequences(20)])
    assert_close(scores(converted), scores(model), atol=1e-4, rtol=0)


@pytest.mark.parametrize("part", ["lm_head", "model.embed_tokens", "model.norm", "model.layers.0.mlp.up_proj"])
def test_a_stock_model_that_has_learnt_anything_is_neither_started_nor_given_digits(part):
    stock = tf.LlamaForCausalLM(llama())
    stock.get_submodule(part).weight.data += 0.02 * torch.randn(16)  # Training moves rare tokens' rows together.
    with pytest.raises(ValueError, match="would discard"):
        mr.MixedRadixForCausalLM.from_backbone(stock, vocabulary="digits")
    expected = scores(stock)
    model = mr.MixedRadixForCausalLM.from_backbone(stock)
    model.place_labels(sequences(4))
    assert_close(scores(model), expected)


def test_new_tokens_become_likely_unless_the_table_is_frozen(trained):
    new = [[TOKENS - 1, TOKENS - 2]] * 20
    model = copy.deepcopy(trained.model)
    model.head.requires_grad_(False)
    model.place_labels(new)
    assert_close(scores(model), scores(trained.model))
    model.head.requires_grad_(True)
    model.place_labels(new)
    assert model.head.tree.rows.bias[-2:].min() > math.log(0.3)


def test_an_example_of_weight_zero_is_not_read():
    kept = [{"input_ids": ids, "sample_weights": 1.0, "text": "unused"} for ids in sequences(40)]
    models = [build("digits"), build("digits")]
    models[0].place_labels(kept)
    models[1].place_labels([*kept, {**kept[0], "input_ids": [TOKENS - 1] * 5, "sample_weights": 0.0}])
    assert_close(scores(models[0]), scores(models[1]), atol=1e-3, rtol=0)


@pytest.mark.parametrize(
    ("example", "message"),
    [
        ([], "at least one token"),
        ((torch.arange(3),), "at least one token"),
        ([1] * 17, "16 positions"),
        ({"input_ids": [1, 2], "labels": 3}, "labels is 3"),
        ({"input_ids": [1, 2], "labels": [2]}, "a label for each"),
        ({"input_ids": [1, 2], "sample_weights": 1}, "give all the same"),
    ],
)
def test_a_bad_example_is_named(example, message):
    with pytest.raises(ValueError, match=message):
        build("digits").place_labels([np.array([1, 2], np.uint16), example])


@pytest.mark.parametrize("config", [gpt2(), llama()], ids=["LayerNorm", "RMSNorm"])
def test_to_flat_never_loses_the_biases(config, tmp_path):
    model = build(None, config)
    model.place_labels(sequences(40))
    expected = scores(model)
    flat = mr.to_flat(model, share=True)
    assert_close(scores(flat), expected, atol=1e-4, rtol=0)
    assert_close(scores(model), expected)
    if isinstance(config, tf.LlamaConfig):
        with pytest.raises(ValueError, match="would drop"):
            flat.save_pretrained(tmp_path)
        return
    flat.save_pretrained(tmp_path)
    assert_close(scores(tf.GPT2LMHeadModel.from_pretrained(tmp_path)), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("first_tokens", [64, TOKENS])
def test_the_search_of_many_digits_finds_the_exact_best(monkeypatch, first_tokens):
    monkeypatch.setattr("hf_mixradix.heads.tree.vocabulary_tree.MIN_SEARCHED_TOKENS", 0)
    monkeypatch.setattr("hf_mixradix.kernels.cpu.vocabulary.FIRST_TOKENS", first_tokens)
    model = build("digits")
    model.place_labels(sequences(400))
    head = model.head
    head.tree.set_live(torch.arange(TOKENS) != 11)
    features = 4 * head.tree.rows.read(torch.arange(40)).detach()
    excluded = torch.stack([torch.arange(40), torch.full((40,), -100)], dim=1)
    logits = F.linear(features, head.tree.rows.read(None), head.tree.rows.bias).detach()
    exact = logits.scatter(1, excluded[:, :1], -math.inf).log_softmax(1).topk(10)

    found = head.topk(features, 10, exclude=excluded)
    assert not found.exact
    assert (found.labels == exact.indices).float().mean() > 0.98
    assert_close(found.log_probs, exact.values, atol=0.3 if first_tokens < TOKENS else 0.02, rtol=0)


def test_soft_labels_are_shifted_and_train_as_ids_do(tmp_path):
    def one_hot(examples):
        ids = torch.tensor([ids[:6] for ids in examples])
        return {"input_ids": ids, "labels": F.one_hot(ids, 300).float()}

    data = [[token % 300 for token in ids[:6]] for ids in sequences(16)]
    models = [build("digits", gpt2(300)), build("digits", gpt2(300))]
    for model, collator in zip(models, (None, one_hot), strict=True):
        args = arguments(tmp_path, max_steps=2, learning_rate=0.01, adam_epsilon=1e-3)
        mr.MixedRadixTrainer(model, args, collator, data).train()
    assert_close(scores(models[0]), scores(models[1]), atol=1e-4, rtol=0)
