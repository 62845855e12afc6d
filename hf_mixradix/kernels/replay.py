"""Replaying a head's many small GPU operations as one CUDA graph, which costs a single launch."""

import functools
import gc
import threading
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from .devices import GPU_KERNELS
from .reference import sparse_rows

EAGER_CALLS = 2
"""Calls of one shape before it is captured. They also compile the kernels, which a capture must not do."""
MOST_GRAPHS = 16
"""Each keeps the memory of its intermediate results, so further shapes run as they are."""
LARGEST = 2**24
"""Past this size the work outlasts its launches, and a graph would only hold memory."""

Function = Callable[..., Sequence[Tensor]]
_replaying = threading.RLock()


class Replays:
    """Runs functions of a module's weights, and captures those that are called again and again.

    A function must keep its shapes, read nothing back from the device, and depend only on its inputs, its key and
    the module's tensors. Its results are copied out of the graph, so they are the caller's own.
    """

    def __init__(self, module: nn.Module | None = None) -> None:
        self._module = module
        self._places: object = None
        self._graphs: dict[Hashable, _Graph] = {}
        self._calls: Counter[Hashable] = Counter()

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_places": None, "_graphs": {}}

    def __call__(
        self, key: Hashable, function: Function, *inputs: Tensor, size: int, grad: bool = False
    ) -> Sequence[Tensor]:
        """Return `function(*inputs)`; with `grad`, differentiably if autograd is on.

        Args:
            size: Roughly the entries of its largest intermediate result.
        """
        device = inputs[0].device
        if not (GPU_KERNELS and can_capture(device) and 0 < size <= LARGEST):
            return function(*inputs)
        tensors = _tensors(self._module) if self._module else []
        places = [(tensor.data_ptr(), tensor.dtype, tensor.requires_grad) for tensor in tensors]
        trained = [tensor for tensor in tensors if tensor.requires_grad] if grad and torch.is_grad_enabled() else None
        shapes = [(tensor.shape, tensor.dtype, tensor.requires_grad) for tensor in inputs]
        stream, exact = torch._C._cuda_getCurrentRawStream(device.index), torch.are_deterministic_algorithms_enabled()
        key = (key, trained is None, stream, exact, *shapes)
        with _replaying:
            if places != self._places or len(self._calls) > 64 * MOST_GRAPHS:
                self._places, self._graphs, self._calls = places, {}, Counter()
            if (graph := self._graphs.get(key)) is None:
                self._calls[key] += 1
                if self._calls[key] <= EAGER_CALLS or len(self._graphs) >= MOST_GRAPHS:
                    return function(*inputs)
                graph = self._graphs[key] = _Graph(function, inputs, self._module, trained)
            if graph.backward is None:
                return graph.run(inputs)
            return _Differentiable.apply(graph, function, *inputs, *(trained or ()))


def _tensors(module: Any) -> list[Tensor]:
    """Return a module's parameters and buffers, several times as quickly as its own methods."""
    found = [tensor for home in (module._parameters, module._buffers) for tensor in home.values() if tensor is not None]
    for child in module._modules.values():
        found += _tensors(child)
    return found


def is_transformed() -> bool:
    """Whether the tracer or `torch.func` is following the operations. Neither can see into a kernel."""
    return torch.jit.is_tracing() or torch._C._functorch.peek_interpreter_stack() is not None


def can_capture(device: torch.device) -> bool:
    """Whether this is the current GPU, and nobody else is recording its operations."""
    return (
        device.type == "cuda"
        and not torch.compiler.is_compiling()
        and device.index == torch.cuda.current_device()
        and not torch.cuda.is_current_stream_capturing()
        and not torch._C._len_torch_dispatch_stack()
        and not is_transformed()
        # Activation checkpointing expects a second run to save the same tensors as the first.
        and torch._C._autograd._top_saved_tensors_default_hooks(True) is None
    )


class _Calling(nn.Module):
    """Lets `functional_call` swap a module's parameters while any function runs."""

    def __init__(self, module: nn.Module | None, function: Function) -> None:
        super().__init__()
        self.module, self.function = module, function

    def forward(self, *inputs: Tensor) -> Sequence[Tensor]:
        return self.function(*inputs)


class _Graph:
    """A function's graph, and that of its gradients, with the tensors that they read and write."""

    def __init__(
        self, function: Function, inputs: Sequence[Tensor], module: nn.Module | None, trained: list[Tensor] | None
    ) -> None:
        self.forward, self.runs = torch.cuda.CUDAGraph(), 0
        self.backward: torch.cuda.CUDAGraph | None = None
        caller = _Calling(module, function)

        def call() -> tuple[Sequence[Tensor], list[Tensor]]:
            # Stand-ins share the parameters' memory, but not their hooks or their place in earlier autograd graphs.
            aliases = {id(tensor): tensor.detach().requires_grad_() for tensor in trained or ()}
            named = {name: aliases[id(tensor)] for name, tensor in caller.named_parameters() if id(tensor) in aliases}
            leaves = [
                own.detach().requires_grad_(given.requires_grad) for own, given in zip(self.inputs, inputs, strict=True)
            ]
            return torch.func.functional_call(caller, named, tuple(leaves)), [*leaves, *aliases.values()]

        # The gradients are captured during the caller's forward pass, whose autocast must not reach them.
        no_autocast = torch.autocast(inputs[0].device.type, enabled=False)
        with torch.inference_mode(False), torch.set_grad_enabled(trained is not None), no_autocast:
            self.inputs = [tensor.detach().clone(memory_format=torch.contiguous_format) for tensor in inputs]
            self.upstream: dict[int, Tensor] = {}
            if trained is not None:  # No earlier call need have reached the gradients' kernels, or autograd's thread.
                outputs, sources = call()
                self.upstream = {
                    i: torch.zeros_like(output) for i, output in enumerate(outputs) if output.requires_grad
                }
                if self.upstream:
                    self._differentiate(outputs, sources)
            outputs, sources = _capture(self.forward, call)
            self.outputs = [output.detach() for output in outputs]
            if self.upstream:
                self.backward, self.written = torch.cuda.CUDAGraph(), set[int]()
                pool = self.forward.pool()
                self.gradients, self.parts = _capture(
                    self.backward, lambda: self._differentiate(outputs, sources), pool
                )

    def _differentiate(self, outputs: Sequence[Tensor], sources: Sequence[Tensor]) -> tuple[list[Any], list[Tensor]]:
        """Return each source's gradient, and the dense tensors that those consist of."""
        wanted = [source for source in sources if source.requires_grad]
        roots, upstream = [outputs[index] for index in self.upstream], list(self.upstream.values())
        found = iter(torch.autograd.grad(roots, wanted, upstream, retain_graph=True, allow_unused=True))
        gradients = [next(found) if source.requires_grad else None for source in sources]
        parts = (
            (grad._indices()[0], grad._values()) if grad.is_sparse else (grad,)
            for grad in gradients
            if grad is not None
        )
        return gradients, [part.contiguous() for pair in parts for part in pair]

    def run(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        self.replay(inputs)
        return [output.clone() for output in self.outputs]

    def replay(self, inputs: Sequence[Tensor]) -> None:
        for own, given in zip(self.inputs, inputs, strict=True):
            own.copy_(given.detach() if given.requires_grad else given)
        self.forward.replay()
        self.runs += 1

    def run_backward(self, upstream: Sequence[Tensor | None]) -> list[Tensor | None]:
        for index, own in self.upstream.items():
            if (given := upstream[index]) is not None:
                own.copy_(given)
            elif index in self.written:
                own.zero_()
        self.written = {index for index in self.upstream if upstream[index] is not None}
        self.backward.replay()  # type: ignore[union-attr]
        parts = map(torch.clone, self.parts)
        return [
            None
            if grad is None
            else sparse_rows(next(parts), next(parts), len(grad))
            if grad.is_sparse
            else next(parts)
            for grad in self.gradients
        ]


class _Differentiable(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, graph: _Graph, function: Function, *sources: Tensor) -> tuple[Tensor, ...]:
        outputs = graph.run(sources[: len(graph.inputs)])
        ctx.graph, ctx.function, ctx.run = graph, function, graph.runs
        ctx.save_for_backward(*sources)
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(*(output for index, output in enumerate(outputs) if index not in graph.upstream))
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor | None) -> tuple[Tensor | None, ...]:
        graph, sources = ctx.graph, ctx.saved_tensors
        inputs = sources[: len(graph.inputs)]
        if torch.is_grad_enabled():  # A gradient that will itself be differentiated needs the operations one by one.
            pairs = [pair for pair in zip(ctx.function(*inputs), upstream, strict=True) if pair[1] is not None]
            (roots, given), wanted = zip(*pairs, strict=True), [source for source in sources if source.requires_grad]
            found = iter(torch.autograd.grad(roots, wanted, given, create_graph=True, allow_unused=True))
            return None, None, *(next(found) if source.requires_grad else None for source in sources)
        if ctx.run != graph.runs:  # A later call has overwritten what this one's gradients are made from.
            graph.replay(inputs)
        return None, None, *graph.run_backward(upstream)


def _capture(graph: torch.cuda.CUDAGraph, work: Callable[[], Any], pool: Any = None) -> Any:
    """Do what `torch.cuda.graph` does, without waiting for the device or emptying its cache."""
    current, side, collecting = torch.cuda.current_stream(), _stream(torch.cuda.current_device()), gc.isenabled()
    side.wait_stream(current)  # Beginning resets the random state, which a replay in the queue may yet read.
    gc.disable()  # Freeing a dead graph would spoil the capture.
    try:
        with torch.cuda.stream(side):
            result = _record(graph, work, pool)
            # Freeing any graph unbinds its stream from cuBLAS's workspace, which lies in this graph's memory. The
            # next graph would otherwise use it too, and might outlive it.
            _record(torch.cuda.CUDAGraph(), lambda: torch.zeros(1, device=side.device), None)
    finally:
        if collecting:
            gc.enable()
    current.wait_stream(side)
    return result


def _record(graph: torch.cuda.CUDAGraph, work: Callable[[], Any], pool: Any) -> Any:
    graph.capture_begin(pool, capture_error_mode="thread_local")
    try:
        return work()
    finally:
        graph.capture_end()


@functools.cache
def _stream(device: int) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)
