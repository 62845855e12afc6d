"""What differs on a GPU: other kernels, mixed precision, and no waiting for the device."""

import contextlib
import copy

import pytest
import torch
import transformers as tf
from torch.testing import assert_close

import hf_mixradix as mr
from hf_mixradix.heads.tree import table, weights
from tests.helpers import (
    KINDS,
    ROOT,
    batch,
    blobs,
    clustered,
    gradients,
    random_head,
    rows,
    run_python,
    save_backbone,
    trainer,
)

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
HEADS = [*((kind, 50, None) for kind in KINDS), ("tree", 7000, None), ("tree", 7000, [8, 7, 130])]


@pytest.fixture(params=[False, True], ids=["candidates", "dense"])
def one_loss(request, monkeypatch):
    """Give the CPU and the GPU the same loss, and the same rows to update."""
    monkeypatch.setattr(weights, "trains_densely", lambda *_: request.param)
    monkeypatch.setattr(table, "UPDATED_ROWS", 128)


@contextlib.contextmanager
def never_waiting():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.parametrize(
    ("sizes", "options"),
    [
        ((9001, 70, 3, 5), {}),
        ((40_000, 128, 150, 1), {"dtype": torch.bfloat16}),
        ((9001, 64, 40, 14), {"dtype": torch.float16, "quantized": True, "radices": [40, 8, 30], "rank": 33}),
    ],
)
def test_the_search_kernels_match_exact_scoring(sizes, options):
    pytest.importorskip("tests.kernels.triton_checks").check_search("cuda", *sizes, **options)


@pytest.mark.parametrize(("width", "dtype"), [(70, torch.float32), (768, torch.bfloat16)])
def test_the_row_kernels_match_the_reference(width, dtype):
    pytest.importorskip("tests.kernels.triton_checks").check_rows("cuda", width, dtype)


def test_the_chain_kernel_matches_the_walk():
    checks = pytest.importorskip("tests.kernels.triton_checks")
    for chain in checks.CHAINS:
        checks.check_chain("cuda", 500, **chain)


@pytest.mark.parametrize(("kind", "count", "radices"), HEADS)
def test_training_matches_the_cpu_and_never_waits(kind, count, radices, one_loss):
    head = random_head(count, kind=kind, radices=radices, class_weights=torch.rand(count), label_smoothing=0.1)
    heads = {"cpu": head, "cuda": copy.deepcopy(head).cuda()}
    features, labels, results = torch.randn(6, 2, 8, 16), torch.randint(count, (6, 2, 8)), []
    labels[:, :, 0] = -100
    for device, own in heads.items():
        optimizer, inputs, targets = mr.RowAdamW(own, eps=1e-4), features.to(device).requires_grad_(), labels.to(device)
        outputs = []
        for step in range(6):
            optimizer.param_groups[-1]["lr"] = 0.002 * step
            with never_waiting() if step else contextlib.nullcontext():
                # Both forward passes come first, so that the second overwrites what the first's gradients need.
                first, second = (own(inputs[step, part], targets[step, part]) for part in range(2))
                (3 * first.loss + second.axis_losses[step % 2]).backward()
                if step % 2:
                    optimizer.clip_grad_norm_(1.0)
                optimizer.step()
                optimizer.zero_grad()
            outputs += [first.loss, second.label_losses]
        results.append((outputs, inputs.grad, list(own.parameters())))
        features = features.detach()
    assert_close(*results, atol=1e-3, rtol=1e-3, check_device=False)


def test_sampling_follows_the_distribution():
    head, features = random_head(36, label_order="circular"), torch.randn(1, 16)
    expected, on_gpu, inputs = head.distribution(features), copy.deepcopy(head).cuda(), features.cuda()
    actions = [on_gpu.distribution(inputs).sample((2000,))]
    on_gpu.distribution(inputs).log_prob(actions[0])
    for _ in range(9):
        with never_waiting():
            policy = on_gpu.distribution(inputs)
            actions.append(policy.sample((2000,)))
            loss = policy.log_prob(actions[-1]).mean() + 0.5 * policy.entropy()[0]
            with torch.no_grad():
                scored = policy.log_prob(actions[-1])
    assert not torch.equal(actions[-1], actions[-2])
    assert_close(scored.cpu(), expected.log_prob(actions[-1].cpu()), atol=1e-4, rtol=1e-4)
    assert_close(
        torch.cat(actions).flatten().bincount(minlength=36).cpu() / 20_000, expected.probs[0], atol=0.015, rtol=0
    )
    wanted = expected.log_prob(actions[-1].cpu()).mean() + 0.5 * expected.entropy()[0]
    assert_close(gradients(on_gpu, loss), gradients(head, wanted), atol=1e-4, rtol=1e-3, check_device=False)


def test_a_search_follows_the_weights():
    features, head = clustered(40_000, 96).cuda(), mr.MixedRadixClassificationHead(96, 40_000).cuda()
    head.place_labels(features, torch.arange(40_000))
    for change in (lambda: None, head.scorer.rows.weight.data.neg_, lambda: head.settle_beam(features[:64]), head.half):
        change()
        head.topk(features[:1], 3)
        with never_waiting():
            found = [head.topk(part, 3) for part in features[:50].split(10)]
        exact = copy.deepcopy(head).float().log_probs(features[:50])
        assert_close(
            exact.gather(1, torch.cat([best.labels for best in found]))[:, 0], exact.amax(1), atol=0.02, rtol=0
        )


@pytest.mark.parametrize(("kind", "count", "radices"), HEADS)
def test_heads_match_the_cpu_and_topk_never_waits(kind, count, radices, one_loss):
    head, features, labels = (
        random_head(count, kind=kind, radices=radices),
        torch.randn(8, 16),
        torch.randint(count, (8,)),
    )
    on_gpu, inputs = copy.deepcopy(head).cuda(), features.cuda()
    expected, found = gradients(head, head(features, labels).loss), gradients(on_gpu, on_gpu(inputs, labels).loss)
    assert_close(found, expected, atol=1e-3, rtol=1e-3, check_device=False)
    for beam in (None, 6):
        head.eval().beam_width = on_gpu.eval().beam_width = beam
        for own, given in ((head, features), (on_gpu, inputs)):
            own.settle_beam(given)
            own.topk(given, 3)
        with never_waiting():
            best = [on_gpu.topk(inputs, 3) for _ in range(3)][-1]
        expected = head.topk(features, 3, exact=beam is None)
        assert_close(tuple(best), tuple(expected), atol=5e-3, rtol=1e-3, check_device=False)
    assert on_gpu.distribution(inputs).entropy(4).isfinite().all()
    for restart in (False, True):
        on_gpu.place_labels(*blobs(count), restart=restart)
        on_gpu.check_loaded("the GPU")


def test_a_search_replays_as_a_cuda_graph():
    head, features = random_head(7000).cuda().eval(), torch.randn(4, 16, device="cuda")
    head.topk(features, 3)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        best = head.topk(features, 3)
    features.normal_()
    graph.replay()
    assert_close(best, head.topk(features, 3))


@pytest.mark.parametrize("precision", [{}, {"bf16": True}, {"fp16": True}, "bf16 weights"])
def test_training_saving_and_growing(tmp_path, precision):
    dtype, options = (torch.bfloat16, {}) if isinstance(precision, str) else (torch.float32, precision)
    model = mr.MixedRadixForSequenceClassification.from_pretrained(
        save_backbone(tmp_path), num_labels=4000, dtype=dtype
    )
    data = rows(4000, 128)
    training = trainer(model, tmp_path / "out", data, data, use_cpu=False, max_steps=20, **options)
    training.train()
    assert training.evaluate()["eval_accuracy"] > 0.9
    training.save_model()
    loaded = tf.AutoModelForSequenceClassification.from_pretrained(tmp_path / "out", device_map="cuda")
    loaded.add_labels(["w1 w2 w80"])
    assert loaded(**batch().to("cuda")).logits.shape == (4, 4001)


def test_a_converted_language_model_generates_the_same_text():
    flat = tf.GPT2LMHeadModel(tf.GPT2Config(vocab_size=5000, n_embd=32, n_layer=1, n_head=2)).cuda().eval()
    converted = mr.from_flat(flat, torch.randint(5000, (64, 64)).split(8), agreement=0.9, progress=False)
    prompt = torch.randint(5000, (2, 4), device="cuda")
    settings = {"max_new_tokens": 5, "repetition_penalty": 1.3, "pad_token_id": 0}
    assert torch.equal(converted.generate(prompt, **settings), flat.generate(prompt, **settings))
    converted.head.beam_width = 8
    assert converted.generate(prompt, max_new_tokens=5, pad_token_id=0).shape == (2, 9)


@pytest.mark.parametrize("check", ["resume", "adapter"])
def test_whole_runs(check, tmp_path):
    run_python(ROOT / "tests/device_checks.py", check, tmp_path)
