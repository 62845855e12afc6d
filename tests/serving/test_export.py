import onnxruntime
import pytest
import torch
from torch.testing import assert_close

import hf_mixradix as mr
from tests.helpers import batch, clustered, rows, tiny_model

HEADS = [
    {"num_labels": 50},
    {"num_labels": 7001, "radices": [8, 7, 130], "beam_width": 6},
    {"num_labels": 7001, "radices": [8, 900], "placement": "gray", "beam_width": 40},
    {"num_labels": 5000, "kind": "chained"},
    {"num_labels": 5000, "kind": "independent", "label_order": "linear"},
]


@pytest.mark.parametrize("options", HEADS, ids=str)
def test_exports_give_the_same_labels_at_any_batch_and_length(tmp_path, options):
    model = tiny_model(**options).eval()
    model.place_labels(rows(options["num_labels"], 400), progress=False)
    program = mr.export_program(model, batch(1), top_k=3).module()
    mr.export_onnx(model, tmp_path / "model.onnx", batch(1), top_k=3)
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    for inputs in (batch(1), batch(5)):
        output = model(**inputs, top_k=3)
        arrays = session.run(["top_log_probs", "top_labels"], {name: tensor.numpy() for name, tensor in inputs.items()})
        for found in (program(**inputs), tuple(map(torch.from_numpy, arrays))):
            assert_close(found, (output.top_log_probs, output.top_labels), atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_exports_to_a_file_that_runs_and_keeps_its_beam(tmp_path, dtype):
    features = clustered(7000, 32).to(dtype)
    head = mr.MixedRadixClassificationHead(32, 7000, radices=[8, 900], beam_width=2).to(dtype).eval()
    head.place_labels(features, torch.arange(7000))
    mr.export_onnx(head, tmp_path / "head.onnx", {"features": features[:1]}, top_k=1)
    inputs = torch.randn(200, 32).to(dtype)
    _, labels = onnxruntime.InferenceSession(tmp_path / "head.onnx").run(None, {"features": inputs.float().numpy()})
    searched, exact = (head.topk(inputs, 1, exact=exact).labels.numpy() for exact in (False, True))
    assert (labels == searched).mean() > 0.93 > (labels == exact).mean()  # Rounding decides a few near ties.
    assert (head.tree.rows.weight.dtype, head.index_state) == (dtype, "fresh")


def test_a_training_model_is_refused():
    with pytest.raises(ValueError, match="eval"):
        mr.export_program(tiny_model(num_labels=5), batch())


def test_an_ngram_graph_gathers_no_rows_for_padding():
    names = ["head chef", "bus driver", "night nurse"]
    backbone, tokenizer = mr.fit_ngrams(names, hidden_size=48)
    model = mr.MixedRadixForSequenceClassification.from_backbone(backbone, label_names=names).eval()
    model.head.place_labels(clustered(3, 48), torch.arange(3))
    program = mr.export_program(model, tokenizer("chef", return_tensors="pt"), top_k=2).module()
    gathered = []

    class CountRows(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            if function is torch.ops.aten.embedding.default:
                gathered.append(args[1].numel())
            return function(*args, **(kwargs or {}))

    for texts in ([""], ["head chef " * 400, "жук", *["bus driver"] * 30]):
        inputs = tokenizer(texts, padding=True, return_tensors="pt")
        with CountRows():
            log_probs, _ = program(**inputs)
        assert_close(log_probs, model(**inputs, top_k=2).top_log_probs, atol=1e-4, rtol=1e-4)
    assert max(gathered) < 2 * inputs["input_ids"].shape[1]  # With padding, it would be 192 times the length.
