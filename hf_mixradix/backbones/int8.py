"""Running a BERT's layers in int8 on a CPU. Its embeddings stay in torch, so they may be compressed."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, cast

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from transformers import PreTrainedModel

from ..heads.watch import WeightWatcher
from ..kernels.forking import fork_safe_lock
from .int8_weights import Int8Linear

if TYPE_CHECKING:
    from onnxruntime import InferenceSession
    from transformers.models.bert.modeling_bert import BertLayer

BERT_CLASSES = ("BertModel", "RobertaModel", "XLMRobertaModel", "CamembertModel")
"""They have the same layers."""

# Chosen by hand.
MIN_HIDDEN_SIZE = 256
"""A narrower backbone spends little of its time in products, and is left exact."""
# Tuned on all-MiniLM-L6-v2, whose activations then stay in a cache of 1 MB.
TOKENS_PER_RUN = 256

_lock = fork_safe_lock()


def bert_layers(backbone: PreTrainedModel) -> nn.Module | None:
    """Return the module that holds a backbone's layers, if they are BERT's and large enough to gain from int8."""
    if type(backbone).__name__ not in BERT_CLASSES:
        return None
    config = backbone.config
    if config.is_decoder or config.hidden_act != "gelu" or config.hidden_size < MIN_HIDDEN_SIZE:
        return None
    return cast(nn.Module, backbone.encoder)


class Int8Layers:
    """Keeps a session for a backbone's layers, and builds it again when they change. Threads may share one.

    Args:
        list_modules: Returns the modules of `bert_layers`, that one first, and then its parents; or none.
    """

    def __init__(self, list_modules: Callable[[], list[nn.Module]]) -> None:
        self._list_modules = list_modules
        self._watcher = WeightWatcher(list_modules, ignored=("names_check",))
        self._checked: tuple[int, int | None] = (-1, None)
        self._built: tuple[int | None, InferenceSession] | None = None

    def __reduce__(self) -> tuple[object, ...]:
        return type(self), (self._list_modules,)

    def weights_hash(self) -> int | None:
        """Return a hash of the layers' weights, or None if they cannot run in int8 where and as they are."""
        revision = self._watcher.revision()
        if self._checked[0] != revision:
            modules = self._list_modules()
            fingerprint = self._watcher.fingerprint() if modules and _are_plain(modules[0]) else None
            self._checked = revision, None if fingerprint is None else fingerprint.float16
        return self._checked[1]

    def __call__(self, embeddings: Tensor, lengths: NDArray[np.int64], weights_hash: int) -> Tensor:
        """Return the last hidden states of `[texts, positions, hidden]` embeddings, with zeros for the padding.

        Args:
            lengths: Each text's number of tokens, which come before its padding.
            weights_hash: What that method has just returned.
        """
        from .int8_graph import INPUT  # Importing ONNX Runtime takes a fifth of a second.

        session = self._session(weights_hash)
        inputs = embeddings.numpy(force=True)
        states = np.zeros_like(inputs)

        def run(texts: NDArray[np.intp]) -> None:
            length = lengths[texts[0]]
            (states[texts, :length],) = session.run(None, {INPUT: inputs[texts, :length]})

        runs = runs_of_one_length(lengths)
        threads = min(torch.get_num_threads(), len(runs))
        if threads <= 1:
            list(map(run, runs))
        else:
            with ThreadPoolExecutor(threads) as pool:
                list(pool.map(run, runs))
        return torch.from_numpy(states)

    def _session(self, weights_hash: int) -> "InferenceSession":
        from .int8_graph import int8_session

        with _lock:
            if self._built is None or self._built[0] != weights_hash:
                layers = cast("list[BertLayer]", self._list_modules()[0].layer)
                self._built = weights_hash, int8_session(layers)
            return self._built[1]


def _are_plain(layers: nn.Module) -> bool:
    """Whether the layers are in fp32 on a CPU, and have nothing that the graph would lack, such as an adapter."""
    for module in layers.modules():
        is_stock = type(module).__module__.startswith(("torch.nn.", "transformers.models.", "transformers.activations"))
        if not is_stock and type(module) is not Int8Linear:
            return False
        if not all(weight.is_cpu and weight.dtype == torch.float32 for weight in module.parameters(recurse=False)):
            return False
    return True


def runs_of_one_length(lengths: NDArray[np.int64]) -> list[NDArray[np.intp]]:
    """Return the indices of the texts that each call of the session takes."""
    runs = []
    for length in set(lengths.tolist()) - {0}:
        texts = np.flatnonzero(lengths == length)
        size = max(1, TOKENS_PER_RUN // length)
        runs += [texts[start : start + size] for start in range(0, len(texts), size)]
    return runs
