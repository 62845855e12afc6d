"""The `tree` kind. A label's score is its own row's logit, as in a flat softmax; the levels above only route."""

import functools
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ...kernels import ood as doubt
from ...kernels.bounds import EARLY_STOP_MARGINS, LEAST_K, Weights
from ...kernels.reference import BLOCK, exact_topk, joined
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
        method = choose(self.plan, self.index, self.centre, k, scan, exporting=exporting)
        return Method.EXACT if method is Method.SMALL else method

    @property
    def screens(self) -> bool:
        return self.method(1) is Method.SCAN

    def topk(
        self, features: Tensor, k: int, exact: bool = False, scan: bool = False, mask: Tensor | None = None
    ) -> TopK:
        log_probs, labels, normalisers, is_exact = self.best(features, k, exact, scan, mask)
        if (weights := self.plan.options.doubt) is not None and mask is None:
            kernel = _cpu_doubt() if features.is_cpu and not torch.compiler.is_compiling() else doubt
            log_probs = kernel.mix_uniform(log_probs, normalisers, features.detach(), weights)
        elif weights is not None and mask is not None:
            # With the mean of the allowed labels, whose doubted form gives their sum.
            whole, count = self.best(features, 1, exact, scan).normalisers, (mask.to(labels.device) & self.live).sum(-1)
            scores = (
                torch.cat([log_probs, -count.log().expand(len(labels))[:, None]], 1) + (normalisers - whole)[:, None]
            )
            scores = doubt.mix_uniform(scores, whole, features.detach(), weights)
            log_probs = scores[:, :-1] - scores[:, -1:] - count.log().view(-1, 1)
        return (TopK if is_exact else Searched)(log_probs, labels)

    def top_odds(self, features: Tensor, k: int, exact: bool = False, mask: Tensor | None = None) -> TopK:
        """Return a multi-label tree's best labels, each with its own log-probability."""
        log_probs, labels, normalisers, is_exact = self.best(features, k, exact, mask=mask)
        if mask is not None:  # That does not depend on which others are allowed.
            whole = self.best(features, 1, exact).normalisers
            log_probs, normalisers = log_probs + (normalisers - whole).nan_to_num(0, 0, 0)[:, None], whole
        return (TopK if is_exact else Searched)(F.logsigmoid(self.odds(log_probs, normalisers).detach()), labels)

    def best(
        self, features: Tensor, k: int, exact: bool = False, scan: bool = False, mask: Tensor | None = None
    ) -> Best:
        """Return the `k` likeliest labels for `[n, hidden]` features, by the method that suits.

        Args:
            mask: `[labels]` or `[n, labels]`, true where a label is allowed. Probabilities are then among those, and if
                they are fewer than `k`, other labels follow with -inf.
        """
        mask = mask if mask is None else self._checked_mask(mask, features)
        compiling = torch.compiler.is_compiling()
        exporting = compiling and torch.compiler.is_exporting() and not torch.compiler.is_dynamo_compiling()
        method = (
            Method.EXACT if exact else choose(self.plan, self.index, features, k, scan, mask is not None, exporting)
        )
        if method is Method.EXACT:
            found = self._exact_topk(features, k, mask)
        elif compiling and not exporting:
            found = _outside_the_graph(features.detach(), self._handle, k, scan, mask)
        elif method is Method.BEAM:
            found = self._beam_topk(features, k, fixed_beam(self.search, k))
        else:
            found = self._kernel_topk(features, k, method, mask)
        return Best(found[0], found[1], found[2], method is Method.EXACT or method is Method.SMALL)

    def _checked_mask(self, mask: Tensor, features: Tensor) -> Tensor:
        count, n = self.plan.num_labels, features.shape[0]
        if mask.dtype != torch.bool or mask.shape not in ((count,), (1, count), (n, count)):
            raise ValueError(
                f"mask is {mask.dtype} of shape {tuple(mask.shape)}, but must be bool, [{count}] or [{n}, {count}]"
            )
        return mask.to(features.device).reshape(-1, count)

    def beam_topk(self, features: Tensor, k: int, beam: int) -> TopK:
        return Searched(*self._beam_topk(features, k, beam)[:2])

    @torch.no_grad()
    def _exact_topk(self, features: Tensor, k: int, mask: Tensor | None) -> Sequence[Tensor]:
        count, n = self.plan.num_labels, features.shape[0]
        if mask is None:
            return exact_topk(self.rows, count, self.queries(features), k)
        mask = mask.expand(n, count)
        log_probs, labels, normalisers = exact_topk(self.rows, count, self.queries(features), k, mask)
        return log_probs.where(mask.gather(1, labels), -torch.inf), labels, normalisers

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
            return best(features)
        return joined(map(best, features.split(step)))

    def _kernel_topk(self, features: Tensor, k: int, method: Method, mask: Tensor | None) -> Sequence[Tensor]:
        """Search with a compiled kernel, and score every label for the examples that it leaves."""
        scan, state, haste = method is Method.SCAN, self.search, 0.0
        if state.haste and k <= LEAST_K and mask is None and state.is_fresh:  # Nothing else was measured.
            haste = EARLY_STOP_MARGINS[state.haste]
        small = method is Method.SMALL
        result = self.index.kept(small, self._build_kernel, small).search(features, k, scan, mask, haste)
        if result.saw_edit:  # Through memory that the weights share with something else, such as a NumPy array.
            self.index.suspect_weights()
            self.review()
            result = self.index.kept(small, self._build_kernel, small).search(features, k, scan, mask)
        if (left := result.unfinished) is not None:
            mask = mask if mask is None or len(mask) == 1 else mask[left]
            for part, exact in zip(result, self._exact_topk(features[left], k, mask), strict=False):
                part[left] = exact
        return result

    @torch.no_grad()
    def _build_kernel(self, small: bool) -> Any:
        normalised, rows = self.plan.options.normalize, self.rows
        projection = self.projection if normalised else self.centre.new_empty(0, self.plan.width)
        weights = Weights(self.centre, projection, getattr(rows, "digits", rows.weight), rows.scales, rows.bias)
        # Numba and Triton each take a while to import.
        if not self.centre.is_cpu:
            from ...kernels.gpu.search import GroupSearch

            return GroupSearch(rows, self.placement.even_groups() if self.method(1) is Method.WIDEN else None, weights)
        if small:
            from ...kernels.cpu.exact import Scores

            return Scores(weights)
        from ...kernels.cpu.prefilter import Prefilter

        typical = self.centre.new_zeros(self.plan.width) if normalised else self.centre  # Normalising also centres.
        return Prefilter(rows, self.placement.even_groups(), typical.float(), weights)


@functools.cache
def _cpu_doubt() -> Any:
    from ...kernels.cpu import ood as cpu_doubt

    return cpu_doubt


_trees: weakref.WeakValueDictionary[int, Tree] = weakref.WeakValueDictionary()


@torch.library.custom_op("hf_mixradix::topk", mutates_args=(), tags=[torch.Tag.cudagraph_unsafe])
def _outside_the_graph(
    features: Tensor, tree: int, k: int, scan: bool, mask: Tensor | None
) -> tuple[Tensor, Tensor, Tensor]:
    """The search as one step of a compiled graph, so that each call still looks for changes to the weights."""
    return _trees[tree].best(features, k, scan=scan, mask=mask)[:3]


@_outside_the_graph.register_fake
def _(features: Tensor, tree: int, k: int, scan: bool, mask: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
    scores = features.new_empty((features.shape[0], k), dtype=torch.float32)
    return scores, torch.empty_like(scores, dtype=torch.long), scores.new_empty(features.shape[0])
