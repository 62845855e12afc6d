"""What other devices, and several of them, ask of a model. Each is imitated on the CPU."""

import pytest
import torch
import transformers as tf
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

import hf_mixradix as mr
from hf_mixradix.backbones.ngrams.compressed import CompressedNgrams
from hf_mixradix.backbones.ngrams.table import NgramTable
from hf_mixradix.kernels.cpu import ngrams as cpu_ngrams
from tests import helpers


class LargestTensor(TorchDispatchMode):
    """Records the most values that any operation returns."""

    size = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor) and not result.is_sparse:
            self.size = max(self.size, result.numel())
        return result


@pytest.fixture
def uneven_batch():
    """An n-gram table, and a batch of one long text, many short ones and an empty one."""
    texts = [" ".join(f"w{index}" for index in range(100)), *["head chef", "bus driver"] * 30, ""]
    backbone, tokenizer = mr.fit_ngrams(texts, hidden_size=256)
    return backbone.table.train(), tokenizer(texts, padding=True, return_tensors="pt")["input_ids"]


@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.parametrize("is_mps", [False, True])
def test_padding_gets_no_vectors_in_the_gradient_of_ngrams(uneven_batch, is_mps, sparse, monkeypatch):
    table, ids = uneven_batch
    table.sparse = sparse
    directions = torch.randn(len(ids), 256)
    (expected,) = torch.autograd.grad(table(ids, 0), table.weight, directions)

    monkeypatch.setattr(torch.Tensor, "is_cpu", False)
    monkeypatch.setattr(torch.Tensor, "is_mps", is_mps)
    monkeypatch.setattr("hf_mixradix.kernels.reference.BLOCK", 2**16)
    with LargestTensor() as largest:
        (found,) = torch.autograd.grad(table(ids, 0), table.weight, directions)
    assert largest.size < 32 * ids.numel()
    assert found.is_sparse == sparse
    assert_close(found.to_dense(), expected.to_dense(), atol=1e-3, rtol=1e-4)

    (of_nothing,) = torch.autograd.grad(table(ids[-1:], 0).sum(), table.weight)
    assert not of_nothing.to_dense().any()


def test_an_ngram_step_on_the_meta_device_holds_no_more_than_the_table():
    with torch.device("meta"):
        table = NgramTable(100, 2**18, 512)
        ids = torch.ones(256, 4096, dtype=torch.long)
    table.sparse = True
    with LargestTensor() as largest:
        table(ids, 0.15).sum().backward()
    assert largest.size <= table.weight.numel()


def test_a_compressed_table_decodes_no_padding(uneven_batch):
    table, ids = uneven_batch
    compressed = CompressedNgrams.of(table, bits=1)
    rows, weights = cpu_ngrams.weighted_rows(ids, compressed.vocabulary)
    expected = (weights[..., None] * compressed.rows.read(rows.clamp_min(0))).sum(1)
    with LargestTensor() as largest:
        found = compressed._weighted_sum(rows, weights)
    assert largest.size < 32 * ids.numel()
    assert_close(found, expected)


@torch.library.custom_op("hf_mixradix_tests::gelu", mutates_args=())
def compiled_gelu(values: torch.Tensor) -> torch.Tensor:
    return torch.nn.functional.gelu(values)


compiled_gelu.register_fake(torch.empty_like)


@pytest.fixture
def hub_kernels(monkeypatch):
    """Turn Hub kernels on, with a local one for GELU as the only one."""
    kernels = pytest.importorskip("kernels")

    class Gelu(torch.nn.Module):
        def forward(self, input):
            return compiled_gelu(input)

    class Repository:
        def load(self):
            return Gelu

    monkeypatch.setenv("USE_HUB_KERNELS", "YES")
    monkeypatch.setattr("transformers.integrations.hub_kernels.register_kernel_mapping_transformers", lambda: None)
    with kernels.use_kernel_mapping({"GeLU": {"cpu": {kernels.Mode.INFERENCE: Repository()}}}, inherit_mapping=False):
        yield


def runs_a_kernel(model):
    return any("forward" in vars(module) for module in model.modules())


@pytest.mark.parametrize("source", ["backbone", "classifier", "saved"])
def test_hub_kernels_follow_the_mode_and_stay_out_of_exports_and_data_parallel(
    source, hub_kernels, tmp_path, monkeypatch
):
    task = mr.MixedRadixForSequenceClassification
    folder = helpers.save_backbone(tmp_path / "backbone")
    if source == "classifier":
        model = task.from_backbone(tf.AutoModelForSequenceClassification.from_pretrained(folder), num_labels=4)
    else:
        model = task.from_pretrained(folder, num_labels=4)
    if source == "saved":
        model.save_pretrained(tmp_path / "saved")
        model = task.from_pretrained(tmp_path / "saved")
    assert not runs_a_kernel(model.train())
    assert runs_a_kernel(model.eval())

    if source == "backbone":
        assert "hf_mixradix_tests" not in str(mr.export_program(model, helpers.batch(), top_k=2).graph)
        assert runs_a_kernel(model)

    monkeypatch.setattr(tf.TrainingArguments, "n_gpu", 2)
    tf.Trainer(model, helpers.arguments(tmp_path))._wrap_model(model)
    assert not runs_a_kernel(model.train().eval())
