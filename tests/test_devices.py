"""What other devices, and several of them, ask of a model. Each is imitated on the CPU."""

import importlib

import peft
import pytest
import torch
import transformers as tf
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

import hf_mixradix as mr
from hf_mixradix.backbones.ngrams.compressed import CompressedNgrams
from hf_mixradix.backbones.ngrams.table import NgramTable
from hf_mixradix.fitting.corrections import Candidates, _RowLoss
from hf_mixradix.fitting.label_texts import LabelTexts
from hf_mixradix.kernels import reference
from hf_mixradix.kernels.cpu import ngrams as cpu_ngrams
from hf_mixradix.models.hub_kernels import without_hub_kernels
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
    with LargestTensor() as largest:
        (found,) = torch.autograd.grad(table(ids, 0), table.weight, directions)
    assert largest.size < 32 * ids.numel()  # Each character has six slots, of 256 values.
    assert found.is_sparse == sparse
    assert_close(found.to_dense(), expected.to_dense(), atol=1e-3, rtol=1e-4)

    (of_nothing,) = torch.autograd.grad(table(ids[-1:], 0).sum(), table.weight)
    assert not of_nothing.to_dense().any()


def test_compiled_ngrams_gather_no_padding(uneven_batch):
    table, ids = uneven_batch
    rows, weights = cpu_ngrams.weighted_rows(ids, table.vocabulary)
    operations = []

    def backend(graph, inputs):
        operations.extend(node.target for node in graph.graph.nodes)
        return graph

    found = torch.compile(table._weighted_sum, backend=backend, fullgraph=True)(rows, weights)
    assert torch.nn.functional.embedding_bag in operations
    assert_close(found, table._weighted_sum(rows, weights))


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


def test_one_large_label_set_gathers_no_rows_for_the_others():
    tree = helpers.random_head(2000, hidden=64, place=False, problem_type="multi_label_classification").tree
    labels = torch.full((16, 2000), -100)
    labels[:, 0] = 7
    labels[0] = torch.arange(2000)
    candidates = Candidates(labels.clamp_min(-1), 2000, None)
    queries = torch.randn(16, 64)
    with LargestTensor() as largest:
        found = candidates.logits(tree, queries)
    assert largest.size <= 2 * tree.rows.weight.numel()
    assert_close(found, reference.chosen_logits(queries, tree.rows.weight, tree.rows.bias, candidates.ids))

    weight = tree.rows.weight.to("meta")
    with LargestTensor() as largest:
        reference.chosen_logits(queries.to("meta"), weight, weight[:, 0], labels.to("meta"))
    assert largest.size <= 16 * reference.ROWS_PER_EXAMPLE * 64


def test_one_large_label_set_does_not_pad_the_other_corrections():
    tree = helpers.random_head(2000, hidden=64, place=False, problem_type="multi_label_classification").tree
    labels = torch.full((64, 1000), -100)
    labels[:, 0] = 7
    labels[0] = torch.arange(1000)
    with torch.no_grad():
        loss = _RowLoss(tree, torch.randn(64, 64), labels, first_new=2000, keep_old_rows=False)
        with LargestTensor() as largest:
            assert loss(torch.zeros_like(loss.rows), torch.arange(64)) > 0
    assert largest.size < 64 * 1000 * 64 / 10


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


def test_hub_kernels_are_turned_off_through_a_peft_wrapper(hub_kernels, tmp_path, monkeypatch):
    base = mr.MixedRadixForSequenceClassification.from_pretrained(helpers.save_backbone(tmp_path), num_labels=4)
    model = peft.get_peft_model(base, peft.LoraConfig(task_type="SEQ_CLS", target_modules=["query"])).eval()
    assert not runs_a_kernel(without_hub_kernels(model))
    assert runs_a_kernel(model)
    monkeypatch.setattr(tf.TrainingArguments, "n_gpu", 2)
    helpers.trainer(model, tmp_path, None)
    assert not runs_a_kernel(model)


@pytest.fixture
def two_gpus(monkeypatch):
    """Make the Trainer use DataParallel, with torch's own replicas, whose weights are copied on the CPU."""
    replication = importlib.import_module("torch.nn.parallel.replicate")

    def copies(tensors, devices, detach=False):
        return [[(tensor.detach() if detach else tensor).clone() for tensor in tensors] for _ in devices]

    def forward(self, **inputs):
        halves = {name: value.chunk(2) if torch.is_tensor(value) else (value, value) for name, value in inputs.items()}
        replicas = replication.replicate(self.module, [0, 1], detach=not torch.is_grad_enabled())
        outputs = [
            replica(**{name: half[index] for name, half in halves.items()}) for index, replica in enumerate(replicas)
        ]
        joined = {name: torch.cat([torch.atleast_1d(output[name]) for output in outputs]) for name in outputs[0]}
        return type(outputs[0])(**joined)

    monkeypatch.setattr(replication, "_broadcast_coalesced_reshape", copies)
    monkeypatch.setattr(torch.nn.DataParallel, "forward", forward)
    monkeypatch.setattr(tf.TrainingArguments, "n_gpu", 2)


@pytest.mark.parametrize(
    ("frozen", "options"),
    [(False, {}), (True, {}), (True, {"ngrams": True}), (False, {"problem_type": "multi_label_classification"})],
    ids=str,
)
def test_replicas_share_the_label_texts_and_know_whether_the_backbone_trains(
    frozen, options, two_gpus, tmp_path, monkeypatch
):
    texts = {f"L{label}": f"w{label}" for label in range(10)}
    model = helpers.tiny_model(label_names=list(texts), label_texts=texts, **options)
    model.backbone.requires_grad_(not frozen)
    model.processing_class = helpers.tokenizer()
    data = helpers.rows(10, 32)
    if "problem_type" in options:
        data = [row | {"labels": [row["labels"]]} for row in data]
    model.place_labels(data, progress=False)
    LabelTexts.forget(model)
    steps = []
    for_step = LabelTexts.for_step

    def recorded(self, *args):
        labels, features = for_step(self, *args)
        steps.append((self, self.pooled is not None))
        return labels, features

    monkeypatch.setattr(LabelTexts, "for_step", recorded)
    trainer = helpers.trainer(model, tmp_path, data, data, max_steps=2)
    trainer.train()
    assert steps == [(steps[0][0], frozen)] * 4
    assert trainer.evaluate()["eval_loss"] > 0


def test_one_long_label_text_does_not_pad_all_those_of_a_step():
    texts = {f"L{label}": "w1 " * 60 if label % 50 == 0 else "w2" for label in range(200)}
    model = helpers.tiny_model(label_names=list(texts), label_texts=texts)
    model.processing_class = helpers.tokenizer()
    sizes = []
    model.backbone.register_forward_hook(lambda module, args, output: sizes.append(output[0].shape[:2].numel()))
    input_ids = torch.ones(200, 5, dtype=torch.long)
    model.text_features({"input_ids": input_ids}, torch.arange(200))
    assert sizes[0] <= 4 * input_ids.numel()
