"""The `tree` kind. A label's score is its own row's logit, as in a flat softmax; the levels above only route."""

import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...kernels.bounds import Weights
from ...kernels.reference import BLOCK, exact_topk, joined
from ...kernels.replay import is_transformed
from ..options import HeadPlan
from ..scorer import Searched, TopK
from .index import candidates
from .objective import candidate_log_probs
from .policy import Method, choose, fixed_beam
from .weights import TreeWeights


class Best(NamedTuple):
    """The likeliest labels, best first. Adding an example's normaliser to its log-probabilities gives their logits."""

    log_probs: Tensor
    labels: Tensor
    """Both are `[n, k]`."""
    normalisers: Tensor
    """`[n]`: the logsumexp of every label's logit; an estimate unless `exact`."""
    exact: bool


class Tree(TreeWeights):
    """Finds the best labels, by the method that `policy` chooses."""

    def __init__(self, plan: HeadPlan) -> None:
        super().__init__(plan)
        _trees[id(self)], self._handle = self, id(self)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        _trees[id(self)], self._handle = self, id(self)

    def method(self, k: int, scan: bool = False, exporting: bool = False) -> Method:
        """Return how the top `k` would be found now. With `scan`, no group is passed over unless a beam was set."""
        eager = not torch.compiler.is_compiling()
        if not self.plan.routed or (eager and is_transformed()):
            return Method.EXACT
        state = self.review() if eager else self.search
        if not self.index.sees_weights:
            return Method.EXACT
        method = choose(self.plan, state, self.centre, k, exporting)
        return Method.SCAN if scan and method is Method.WIDEN else method

    @property
    def screens(self) -> bool:
        return self.method(1) is Method.SCAN

    def topk(self, features: Tensor, k: int, exact: bool = False, scan: bool = False) -> TopK:
        log_probs, labels, _, exact = self.best(features, k, exact, scan)
        return (TopK if exact else Searched)(log_probs, labels)

    def best(self, features: Tensor, k: int, exact: bool = False, scan: bool = False) -> Best:
        """Return the `k` likeliest labels for `[n, hidden]` features, by the method that suits."""
        exporting = torch.compiler.is_exporting() and not torch.compiler.is_dynamo_compiling()
        method = Method.EXACT if exact else self.method(k, scan, exporting)
        if method is Method.EXACT:
            found = self._exact_topk(features, k)
        elif torch.compiler.is_compiling() and not exporting:
            found = _outside_the_graph(features.detach(), self._handle, k, scan)
        elif method is Method.BEAM:
            found = self._beam_topk(features, k, fixed_beam(self.search, k))
        else:
            found = self._kernel_topk(features, k, scan=method is Method.SCAN)
        return Best(found[0], found[1], found[2], method is Method.EXACT)

    def beam_topk(self, features: Tensor, k: int, beam: int) -> TopK:
        return Searched(*self._beam_topk(features, k, beam)[:2])

    @torch.no_grad()
    def _exact_topk(self, features: Tensor, k: int) -> Sequence[Tensor]:
        count = self.plan.num_labels
        return self.replays(
            ("exact", k),
            lambda x: exact_topk(self.rows, count, self.queries(x), k),
            features,
            size=features.shape[0] * count,
        )

    @torch.no_grad()
    def _beam_topk(self, features: Tensor, k: int, beam: int) -> Sequence[Tensor]:
        def best(part: Tensor) -> tuple[Tensor, ...]:
            queries = self.queries(part)
            found = candidates(self.placement, self.tables[:-1], queries, beam)
            scores, columns = candidate_log_probs(self.rows, queries, found, self.plan.sampled_negatives).topk(k)
            labels = found.labels.gather(1, columns).long()
            first = labels[:, 0].clamp_min(0)
            logits = (self.rows.read(first).float() * queries).sum(1) + self.rows.bias[first]
            return scores, labels, logits.float() - scores[:, 0]

        each = max(beam * self.plan.width, self.plan.counts[0])
        step = max(1, (BLOCK if features.is_cpu else 64 * BLOCK) // each)
        if torch.compiler.is_compiling() or len(features) <= step:
            return self.replays(("beam", k, beam), best, features, size=features.shape[0] * each)
        return joined(map(best, features.split(step)))

    def _kernel_topk(self, features: Tensor, k: int, scan: bool) -> Sequence[Tensor]:
        """Search with the compiled kernel, and score every label for the examples that it leaves."""
        result = self.index.kernel(self._build_kernel).search(features, k, scan)
        if result.saw_edit:  # Through memory that the weights share with something else, such as a NumPy array.
            self.index.suspect_weights()
            self.review()
            result = self.index.kernel(self._build_kernel).search(features, k, scan)
        if (left := result.unfinished) is not None:
            for part, exact in zip(result, self._exact_topk(features[left], k), strict=False):
                part[left] = exact
        return result[:3]

    @torch.no_grad()
    def _build_kernel(self) -> Any:
        normalised, rows = self.plan.options.normalize, self.rows
        projection = self.projection if normalised else self.centre.new_empty(0, self.plan.width)
        weights = Weights(self.centre, projection, rows.weight, rows.scales, rows.bias)
        # Numba and Triton each take a while to import.
        if not self.centre.is_cpu:
            from ...kernels.gpu_search import GroupSearch

            return GroupSearch(rows, self.placement.even_groups() if self.method(1) is Method.WIDEN else None, weights)
        from ...kernels.cpu_search import Prefilter

        typical = self.centre.new_zeros(self.plan.width) if normalised else self.centre  # Normalising also centres.
        return Prefilter(rows, self.placement.even_groups(), typical.float(), weights)


_trees: weakref.WeakValueDictionary[int, Tree] = weakref.WeakValueDictionary()


@torch.library.custom_op("hf_mixradix::topk", mutates_args=(), tags=[torch.Tag.cudagraph_unsafe])
def _outside_the_graph(features: Tensor, tree: int, k: int, scan: bool) -> tuple[Tensor, Tensor, Tensor]:
    """The search as one step of a compiled graph, so that each call still looks for changes to the weights."""
    return _trees[tree].best(features, k, scan=scan)[:3]


@_outside_the_graph.register_fake
def _(features: Tensor, tree: int, k: int, scan: bool) -> tuple[Tensor, Tensor, Tensor]:
    scores = features.new_empty((features.shape[0], k), dtype=torch.float32)
    return scores, torch.empty_like(scores, dtype=torch.long), scores.new_empty(features.shape[0])
