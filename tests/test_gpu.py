"""What differs on a GPU: other kernels, mixed precision, and no waiting for the device."""

import copy

import pytest
import torch
import transformers as tf
from torch.testing import assert_close

import hf_mixradix as mr
from tests.helpers import KINDS, batch, blobs, gradients, random_head, rows, save_backbone, trainer

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
HEADS = [*((kind, 50, None) for kind in KINDS), ("tree", 7000, None), ("tree", 7000, [8, 7, 130])]


@pytest.mark.parametrize(("kind", "count", "radices"), HEADS)
def test_heads_match_the_cpu_and_topk_never_waits(kind, count, radices):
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
        torch.cuda.set_sync_debug_mode("error")
        try:
            best = on_gpu.topk(inputs, 3)
        finally:
            torch.cuda.set_sync_debug_mode("default")
        assert_close(best, head.topk(features, 3, exact=beam is None), atol=1e-3, rtol=1e-3, check_device=False)
    assert on_gpu.distribution(inputs).entropy(4).isfinite().all()
    for restart in (False, True):
        on_gpu.place_labels(*blobs(count), restart=restart)
        on_gpu.check_loaded("the GPU")


def test_a_search_replays_as_a_cuda_graph():
    head, features = random_head(7000, beam_width=8).cuda().eval(), torch.randn(4, 16, device="cuda")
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
