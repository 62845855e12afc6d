"""The `tree` kind's search. A label's score is its own row's logit, as in a flat softmax; the levels above route."""

import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from ...kernels.bounds import EARLY_STOP_MARGINS, MIN_K
from ...kernels.devices import gpu_kernels, is_transformed
from ...kernels.ood import mix_uniform
from ...kernels.reference import BLOCK, exact_topk, joined
from ...kernels.types import SearchResult, Weights
from ..fitted import OodWeights
from ..options import HeadPlan
from ..scorer import Searched, Targets, TopK
from . import placing
from .beam import candidates
from .losses import tree_losses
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


class SearchIndex(Protocol):
    """What a kernel builds from one revision of a tree's rows. It is never saved."""

    def search(self, features: Tensor, k: int, full_scan: bool, mask: Any, early_stop: float, /) -> SearchResult: ...


class Tree(TreeWeights):
    """Finds the best labels, by the method that `policy` chooses."""

    def __init__(self, plan: HeadPlan) -> None:
        super().__init__(plan)
        self._register()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._register()

    def _register(self) -> None:
        """A custom operator cannot take a module, so it finds this one by a number."""
        self._handle = id(self)
        _trees[self._handle] = self

    def losses(self, features: Tensor, targets: Targets, log_probs: Tensor | None) -> Tensor:
        return tree_losses(self, features, targets, log_probs)

    def place(self, features: Tensor, labels: Tensor, counts: Tensor | None, restart: bool) -> None:
        placing.place(self, features, labels, counts, restart)

    def method(self, k: int, scan: bool = False, exporting: bool = False) -> Method:
        """Return how the top `k` would be found now. With `scan`, no group is skipped, even if a beam was set."""
        method = self._choose(self.centre, k, scan, False, exporting)
        return Method.EXACT if method is Method.SMALL else method

    @property
    def uses_full_scan(self) -> bool:
        """Whether `topk` gives every label a four-bit score, and the best ones an exact one."""
        return self.method(1) is Method.FULL_SCAN

    def _choose(self, like: Tensor, k: int, scan: bool, masked: bool, exporting: bool) -> Method:
        if torch.compiler.is_compiling():
            return choose(self, like, k, scan, masked, exporting)
        if is_transformed():
            return Method.EXACT
        state = self.state
        state.refresh()
        if not like.is_cpu:  # It depends on which GPU is the current one.
            return choose(self, like, k, scan, masked, exporting)
        # Choosing would take a tenth of a search's time.
        key = k, scan, masked, exporting, state.index, state.current.search, self.chosen_beam
        return state.cached(key, choose, self, like, k, scan, masked, exporting)

    def topk(
        self, features: Tensor, k: int, exact: bool = False, scan: bool = False, mask: Tensor | None = None
    ) -> TopK:
        best = self.best(features, k, exact, scan, mask)
        ood = self.state.fitted.ood if exact else self.state.current.ood  # A search has just looked for changes.
        if ood is None:
            log_probs = best.log_probs
        elif mask is not None:
            log_probs = self._mixed_among_allowed(best, features.detach(), mask, ood, exact, scan)
        elif features.is_cpu and not torch.compiler.is_compiling():
            log_probs = _cpu_mix_uniform()(best.log_probs, best.normalisers, features.detach(), ood)
        else:
            log_probs = mix_uniform(best.log_probs, best.normalisers, features.detach(), ood)
        result = TopK if best.exact else Searched
        return result(log_probs, best.labels)

    def _mixed_among_allowed(
        self, best: Best, features: Tensor, mask: Tensor, ood: OodWeights, exact: bool, scan: bool
    ) -> Tensor:
        """Mix a masked result with the uniform distribution over all labels, and renormalise among the allowed."""
        unmasked_normalisers = self.best(features, 1, exact, scan).normalisers
        log_allowed = (mask.to(features.device) & self.live).sum(-1).log().view(-1, 1)
        # Mixing is linear, so the mean allowed label, as one more column, gives the allowed labels' mixed sum.
        log_probs = torch.cat([best.log_probs, -log_allowed.expand(len(features), 1)], 1)
        log_probs = log_probs + (best.normalisers - unmasked_normalisers)[:, None]
        mixed = mix_uniform(log_probs, unmasked_normalisers, features, ood)
        return mixed[:, :-1] - mixed[:, -1:] - log_allowed

    def top_odds(
        self, features: Tensor, k: int, exact: bool = False, scan: bool = False, mask: Tensor | None = None
    ) -> TopK:
        """Return a multi-label tree's best labels, each with its own log-probability."""
        log_probs, labels, normalisers, is_exact = self.best(features, k, exact, scan, mask)
        if mask is not None:  # A label's own probability does not depend on which others are allowed.
            unmasked_normalisers = self.best(features, 1, exact, scan).normalisers
            log_probs = log_probs + (normalisers - unmasked_normalisers).nan_to_num(0, 0, 0)[:, None]
            normalisers = unmasked_normalisers
        result = TopK if is_exact else Searched
        return result(F.logsigmoid(self.odds(log_probs, normalisers).detach()), labels)

    def best(
        self, features: Tensor, k: int, exact: bool = False, scan: bool = False, mask: Tensor | None = None
    ) -> Best:
        """Return the `k` likeliest labels for `[n, hidden]` features, by the method that suits.

        Args:
            mask: `[labels]` or `[n, labels]`, true where a label is allowed. Probabilities are then among those, and if
                they are fewer than `k`, other labels follow with -inf.
        """
        if mask is not None:
            mask = self._checked_mask(mask, features)
        compiling = torch.compiler.is_compiling()
        exporting = compiling and torch.compiler.is_exporting() and not torch.compiler.is_dynamo_compiling()
        method = Method.EXACT if exact else self._choose(features, k, scan, mask is not None, exporting)
        if method is Method.EXACT:
            found = self._exact_topk(features, k, mask)
        elif compiling and not exporting:
            found = _search_outside_the_graph(features.detach(), self._handle, k, scan, mask)
        elif method is Method.BEAM:
            found = self._beam_topk(features, k, fixed_beam(self, k))
        else:
            found = self._kernel_topk(features, k, method, mask)
        return Best(found[0], found[1], found[2], method is Method.EXACT or method is Method.SMALL)

    def _checked_mask(self, mask: Tensor, features: Tensor) -> Tensor:
        count = self.plan.num_labels
        n = features.shape[0]
        if mask.dtype != torch.bool or mask.shape not in ((count,), (1, count), (n, count)):
            raise ValueError(
                f"mask is {mask.dtype} of shape {tuple(mask.shape)}, but must be bool, [{count}] or [{n}, {count}]"
            )
        return mask.to(features.device).reshape(-1, count)

    def beam_topk(self, features: Tensor, k: int, beam: int) -> TopK:
        return Searched(*self._beam_topk(features, k, beam)[:2])

    @torch.no_grad()
    def _exact_topk(self, features: Tensor, k: int, mask: Tensor | None) -> Sequence[Tensor]:
        count = self.plan.num_labels
        if mask is None:
            return exact_topk(self.rows, count, self.queries(features), k)
        mask = mask.expand(features.shape[0], count)
        log_probs, labels, normalisers = exact_topk(self.rows, count, self.queries(features), k, mask)
        return log_probs.where(mask.gather(1, labels), -torch.inf), labels, normalisers

    @torch.no_grad()
    def _beam_topk(self, features: Tensor, k: int, beam: int) -> Sequence[Tensor]:
        values_per_example = max(beam * self.plan.width, self.plan.counts[0])
        step = max(1, (BLOCK if features.is_cpu else 64 * BLOCK) // values_per_example)
        if torch.compiler.is_compiling() or len(features) <= step:
            return self._follow_beam(features, k, beam)
        return joined(self._follow_beam(piece, k, beam) for piece in features.split(step))

    def _follow_beam(self, features: Tensor, k: int, beam: int) -> tuple[Tensor, ...]:
        queries = self.queries(features)
        found = candidates(self.placement, self.tables[:-1], queries, beam)
        log_probs, columns = candidate_log_probs(self.rows, queries, found, self.plan.sampled_negatives).topk(k)
        labels = found.labels.gather(1, columns).long()
        first = labels[:, 0].clamp_min(0)
        first_logits = (self.rows.read(first).float() * queries).sum(1) + self.rows.bias[first]
        return log_probs, labels, first_logits.float() - log_probs[:, 0]

    def _kernel_topk(self, features: Tensor, k: int, method: Method, mask: Tensor | None) -> Sequence[Tensor]:
        """Search with a compiled kernel, and score every label for the examples that it leaves."""
        state = self.state
        scan = method is Method.FULL_SCAN
        small = method is Method.SMALL
        settings = state.current.search
        was_measured = settings is not None and k <= MIN_K and mask is None
        margin = EARLY_STOP_MARGINS[settings.early_stop] if settings and was_measured else 0.0
        result = state.cached(small, self._build_index, small).search(features, k, scan, mask, margin)
        if result.saw_edit:  # Through memory that the weights share with something else, such as a NumPy array.
            state.invalidate()
            result = state.cached(small, self._build_index, small).search(features, k, scan, mask, 0.0)
        found = result[:3]
        unfinished = result.unfinished
        if unfinished is not None:
            if mask is not None and len(mask) > 1:
                mask = mask[unfinished]
            for part, exact in zip(found, self._exact_topk(features[unfinished], k, mask), strict=True):
                part[unfinished] = exact
        return found

    @torch.no_grad()
    def _build_index(self, small: bool) -> SearchIndex:
        rows = self.rows
        is_normalised = self.plan.options.normalize
        projection = self.projection if is_normalised else self.centre.new_empty(0, self.plan.width)
        weights = Weights(self.centre, projection, getattr(rows, "digits", rows.weight), rows.scales, rows.bias)
        if not self.centre.is_cpu:
            groups = self.placement.even_groups() if self.method(1) is Method.ADAPTIVE else None
            return gpu_kernels().GroupSearch(rows, groups, weights)
        # Numba takes a while to import.
        if small:
            from ...kernels.cpu.exact import ExactSearch

            return ExactSearch(weights)
        from ...kernels.cpu.prefilter import IndexedSearch

        typical_query = self.centre.new_zeros(self.plan.width) if is_normalised else self.centre
        return IndexedSearch(rows, self.placement.even_groups(), typical_query.float(), weights)


@functools.cache
def _cpu_mix_uniform() -> Callable[[Tensor, Tensor, Tensor, Sequence[float]], Tensor]:
    from ...kernels.cpu import ood  # Numba takes a while to import.

    return ood.mix_uniform


_trees: weakref.WeakValueDictionary[int, Tree] = weakref.WeakValueDictionary()


@torch.library.custom_op("hf_mixradix::topk", mutates_args=(), tags=[torch.Tag.cudagraph_unsafe])
def _search_outside_the_graph(
    features: Tensor, tree: int, k: int, scan: bool, mask: Tensor | None
) -> tuple[Tensor, Tensor, Tensor]:
    """The search as one step of a compiled graph, so that each call still looks for changes to the weights."""
    return _trees[tree].best(features, k, scan=scan, mask=mask)[:3]


@_search_outside_the_graph.register_fake
def _(features: Tensor, tree: int, k: int, scan: bool, mask: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
    log_probs = features.new_empty((features.shape[0], k), dtype=torch.float32)
    return log_probs, torch.empty_like(log_probs, dtype=torch.long), log_probs.new_empty(features.shape[0])
