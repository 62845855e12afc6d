"""A hybrid model whose n-grams answer alone where they are sure."""

import copy
import json

import pytest
import torch

from hf_mixradix import Predictor, export_folder, fit
from hf_mixradix.fitting import cascade
from tests.helpers import ROOT, noisy_rows, run_python, save_backbone

TEXTS, LABELS = noisy_rows(300, seed=2)
VALIDATION = noisy_rows(600, seed=1)


@pytest.fixture(scope="module", autouse=True)
def _tiny_backbones_count():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(cascade, "MIN_HIDDEN_SIZE", 1)
        yield


@pytest.fixture(scope="module")
def model(tmp_path_factory, _tiny_backbones_count):
    options = {"model": save_backbone(tmp_path_factory.mktemp("backbone")), "learning_rate": 1e-2, "batch_size": 64}
    return fit(*noisy_rows(600, 0), validation=VALIDATION, ngrams=True, **options)


def tokenized(model, texts):
    return model.processing_class(list(texts), padding=True, return_tensors="pt")


@torch.no_grad()
def brute_force(model, texts):
    """Return the log-probabilities of the cascade and of the whole model, and which texts the n-grams answer."""
    features, _ = model.encode(tokenized(model, texts))
    first_stage = features * (torch.arange(features.shape[1]) >= model.config.hidden_size)
    best = model.head.tree.rows(model.head.tree.queries(first_stage)).topk(2).values
    is_sure = best[:, 0] - best[:, 1] >= model.calibration.cascade_margin
    whole = model.head.log_probs(features)
    return model.head.log_probs(first_stage).where(is_sure[:, None], whole), whole, is_sure


def test_the_backbone_reads_only_the_unsure_texts(model):
    expected, _, is_sure = brute_force(model, TEXTS)
    assert 0.1 < is_sure.float().mean() < 1
    read = []
    with model.backbone.register_forward_hook(lambda module, args, output: read.append(len(output[0]))):
        answers = Predictor(model).predict(TEXTS, top_k=1)
    assert sum(read) == (~is_sure).sum()
    answers[:20] = [Predictor(model).predict(text, top_k=1) for text in TEXTS[:20]]
    scores = torch.tensor([answer["predictions"][0]["score"] for answer in answers])
    torch.testing.assert_close(scores, expected.amax(1).exp(), atol=1e-4, rtol=0)


def test_it_is_calibrated_as_it_is_served_and_loses_little(model):
    served, whole, _ = brute_force(model, VALIDATION[0])
    labels = torch.tensor([model.config.label2id[name] for name in VALIDATION[1]])
    accuracy = float((served.argmax(1) == labels).double().mean())
    assert model.fitted.accuracy == pytest.approx(accuracy)
    assert (whole.argmax(1) == labels).double().mean() - accuracy <= cascade.MAX_LOSS
    level = model.calibration.level(0.8)
    assert level.coverage == pytest.approx(float((served.amax(1).exp() >= level.threshold).double().mean()), abs=0.004)


def test_the_predictor_decide_and_the_export_agree(model, tmp_path):
    decisions = [answer["decision"] for answer in Predictor(model).predict(TEXTS, precision=0.8)]
    assert None in decisions
    assert any(decisions)
    assert model.decide(tokenized(model, TEXTS), 0.8) == decisions
    export_folder(model, tmp_path)
    done = run_python(ROOT / "examples/onnx_decisions.py", tmp_path, "--precision", "0.8", input="\n".join(TEXTS))
    assert [json.loads(line)["decision"] for line in done.stdout.splitlines()] == decisions


def test_a_text_with_no_known_ngram_is_never_sure(model):
    edited = copy.deepcopy(model)
    edited.head.tree.rows.bias.data[3] += 100
    assert cascade.margins(edited.head, torch.zeros(1, model.head.hidden_size)) == 0


def test_an_added_label_ends_it_for_good(model, tmp_path):
    def rows(texts, labels):
        return [{**model.processing_class(text), "label": label} for text, label in zip(texts, labels, strict=True)]

    updated = copy.deepcopy(model)
    updated.update(rows(["w1 w2"], ["job 1"]), held_out=rows(*VALIDATION))
    assert updated.calibration.cascade_margin is not None
    updated.update(rows(["w50 w51"], ["new job"]), add=["new job"])
    updated.save_pretrained(tmp_path)
    loaded = Predictor(tmp_path).model
    assert loaded.calibrate(rows(*VALIDATION)).cascade_margin is None
