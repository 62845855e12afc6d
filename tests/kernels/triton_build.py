"""Compiles every Triton kernel for an H100, with no GPU. It patches Triton, so it runs in a process of its own."""

from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from hf_mixradix import MixedRadixClassificationHead
from hf_mixradix.heads.digits.compiled import on_gpu
from hf_mixradix.heads.tree.table import Table
from hf_mixradix.kernels.devices import gpu_kernels
from hf_mixradix.kernels.reference import RowStep
from hf_mixradix.kernels.types import Weights

MAX_SHARED_MEMORY = 99 * 1024
"""The least that a program can have on any supported GPU."""
NUM_EXAMPLES = 200
NUM_LABELS = 4096
WIDTH = 384

compiled_kernels = []


def compile_in_place_of_launching():
    def launcher(kernel, grid):
        return lambda *args, **options: compiled_kernels.append(kernel.warmup(*args, grid=grid, **options))

    triton.JITFunction.__getitem__ = launcher
    driver = SimpleNamespace(
        get_current_device=lambda: 0,
        get_current_stream=lambda _: 0,
        get_current_target=lambda: GPUTarget("cuda", 90, 32),
    )
    triton.runtime.driver.set_active(driver)


def build_search(table, queries):
    weights = Weights(torch.zeros(WIDTH), table.weight[:WIDTH], table.weight, table.scales, table.bias)
    groups = torch.arange(NUM_LABELS).int().view(-1, 32)
    gpu_kernels().GroupSearch(table, groups, weights).search(queries, 5, full_scan=False)


def build_rows(table, queries):
    kernels = gpu_kernels().rows
    ids = torch.zeros(NUM_EXAMPLES, 64, dtype=torch.int32)
    logits = kernels.chosen_logits(queries, table.weight, table.bias, ids)
    kernels.query_gradients(table.weight, ids, logits)
    step = RowStep(torch.zeros(NUM_LABELS + 1), torch.zeros(()), 0.1, 0.99, 1e-8, 0.0, -1.0)
    kernels.update_rows(table.weight, ids[:, 0].long(), queries, step)


def build_chains():
    rotary = MixedRadixClassificationHead(8, label_shape=(161, 8), label_order="linear")
    plain = MixedRadixClassificationHead(8, label_shape=(161, 8), label_order=None)
    states = rotary.scorer.begin(torch.zeros(NUM_EXAMPLES, 8))
    on_gpu(rotary.scorer).sample(states, (NUM_EXAMPLES,), 1.0)
    on_gpu(plain.scorer).log_probs(states, torch.zeros(NUM_EXAMPLES, dtype=torch.long), 1.0)


@torch.no_grad()
def main():
    compile_in_place_of_launching()
    table = Table(NUM_LABELS, WIDTH)
    table.reset_parameters(1.0)
    queries = torch.zeros(NUM_EXAMPLES, WIDTH)
    build_search(table, queries)
    build_rows(table, queries)
    build_chains()

    assert len(compiled_kernels) == 12, [kernel.name for kernel in compiled_kernels]
    for kernel in compiled_kernels:
        assert kernel.asm["cubin"], kernel.name
        assert kernel.metadata.shared <= MAX_SHARED_MEMORY, (kernel.name, kernel.metadata.shared)


if __name__ == "__main__":
    main()
