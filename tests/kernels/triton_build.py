"""Compiles every Triton kernel for an H100, with no GPU."""

from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from hf_mixradix import MixedRadixClassificationHead
from hf_mixradix.heads.digits.compiled import on_gpu
from hf_mixradix.heads.tree.table import Table
from hf_mixradix.kernels import reference
from hf_mixradix.kernels.bounds import Weights
from hf_mixradix.kernels.gpu import rows as gpu_rows
from hf_mixradix.kernels.gpu import search as gpu_search

built = {}


def compile_only(kernel, grid):
    return lambda *args, **options: built.update({kernel.__name__: kernel.warmup(*args, grid=grid, **options)})


triton.JITFunction.__getitem__ = compile_only
triton.runtime.driver.set_active(
    SimpleNamespace(
        get_current_device=lambda: 0,
        get_current_stream=lambda _: 0,
        get_current_target=lambda: GPUTarget("cuda", 90, 32),
    )
)
with torch.no_grad():
    table, queries, ids = Table(4096, 384), torch.zeros(200, 384), torch.zeros(200, 64, dtype=torch.int32)
    table.reset_parameters(1.0)
    weights = Weights(queries[0], table.weight[:384], table.weight, table.scales, table.bias)
    gpu_search.GroupSearch(table, torch.arange(4096).int().view(-1, 32), weights).search(queries, 5, scan=False)
    gpu_rows.query_gradients(table.weight, ids, gpu_rows.chosen_logits(queries, table.weight, table.bias, ids))
    step = reference.RowStep(torch.zeros(4097), torch.zeros(()), torch.zeros(()), 0.99, 1e-8, 0.0, -1.0)
    gpu_rows.update_rows(table.weight, ids[:, 0].long(), queries, step)
    rotary, plain = (
        MixedRadixClassificationHead(8, label_shape=(161, 8), label_order=order) for order in ("linear", None)
    )
    states = rotary.scorer.begin(queries[:, :8])
    on_gpu(rotary.scorer).sample(states, (200,), 1.0)
    built["sampling"] = built["_walk"]
    on_gpu(plain.scorer).log_probs(states, ids[:, 0].long(), 1.0)
assert len(built) == 12, list(built)
for name, kernel in built.items():
    assert kernel.asm["cubin"], name
    assert kernel.metadata.shared <= 99 * 1024, (name, kernel.metadata.shared)  # What the smallest such GPUs have.
