"""The `tree` kind's search. A label's score is its own row's logit, as in a flat softmax; the levels above route."""

import functools
import weakref
from collections.abc import Sequence
from types import ModuleType
from typing import Any, NamedTuple, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from ...kernels import ood as ood_kernels
from ...kernels.bounds import EARLY_STOP_MARGINS, MIN_K
from ...kernels.devices import gpu_kernels, is_transformed
from ...kernels.reference import BLOCK, exact_topk, joined
from ...kernels.types import SearchResult, Weights
from ..exclusion import allowed_mask
from ..options import HeadPlan
from ..scorer import Searched, Targets, TopK
from . import placing
from .beam import candidates
from .losses import tree_losses
from .masks import count_allowed, of_examples
from .objective import candidate_log_probs
from .policy import NORMALISER_K, Method, choose, fixed_beam
from .weights import TreeWeights

# Chosen by hand.
MAX_MASK_BYTES = 2**28
"""Exact scoring turns excluded ids into masks, for as many examples at a time as fit in this."""


class Best(NamedTuple):
    """The likeliest labels, best first. Adding an example's normaliser to its log-probabilities gives their logits."""

    log_probs: Tensor
    labels: Tensor
    """Both are `[n, k]`."""
    normalisers: Tensor
    """`[n]`: the logsumexp of every label's logit; an estimate unless `exact`."""
    exact: bool
    unmasked_normalisers: Tensor | None = None
    """`[n]`: the same with the labels that a mask forbids, if the scores need them and a kernel found them."""


class SearchIndex(Protocol):
    """What a kernel builds from one revision of a tree's rows. It is never saved."""

    def search(
        self,
        features: Tensor,
        k: int,
        full_scan: bool,
        mask: Any,
        early_stop: float,
        with_unmasked: bool,
        excluded: Any,
        /,
    ) -> SearchResult: ...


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
        self,
        features: Tensor,
        k: int,
        exact: bool = False,
        scan: bool = False,
        mask: Tensor | None = None,
        excluded: Tensor | None = None,
    ) -> TopK:
        if mask is not None:
            mask = self._checked_mask(mask, features)
        best = self._best(features, k, exact, scan, mask, excluded)
        is_masked = mask is not None or excluded is not None
        if exact and is_masked:
            self._refresh()
        ood = self.state.fitted.ood if exact else self.state.current.ood  # A search has just looked for changes.
        counts = count_allowed(self, mask, excluded, is_exact=ood is not None) if is_masked else None
        result = TopK if best.exact else Searched
        if ood is None:
            return result(best.log_probs, best.labels)
        kernels = _cpu_ood_kernels() if features.is_cpu and not torch.compiler.is_compiling() else ood_kernels
        if counts is None:
            return result(kernels.mix_uniform(best.log_probs, best.normalisers, features.detach(), ood), best.labels)
        normalisers = best.unmasked_normalisers
        if normalisers is None:
            normalisers = self.best(features, 1, exact, scan).normalisers
        masked = best.log_probs, best.normalisers, counts
        return result(kernels.mix_among_allowed(*masked, normalisers, features.detach(), ood), best.labels)

    def count_allowed(self, mask: Tensor) -> Tensor:
        """Return how many labels that were not removed each of `[masks, labels]` masks allows, which must be some."""
        self._refresh()
        return count_allowed(self, mask, None)

    def _refresh(self) -> None:
        """Look for changes to the weights, where `count_allowed` would read what was cached of them."""
        if self.centre.is_cpu and not (torch.compiler.is_compiling() or is_transformed()):
            self.state.refresh()

    def top_odds(
        self,
        features: Tensor,
        k: int,
        exact: bool = False,
        scan: bool = False,
        mask: Tensor | None = None,
        excluded: Tensor | None = None,
    ) -> TopK:
        """Return a multi-label tree's best labels, each with its own log-probability.

        That depends on the normaliser, which a search only estimates. So that `k` makes no difference, the normaliser
        always comes from a search for `NORMALISER_K` labels.
        """
        usual_k = min(NORMALISER_K, self.plan.num_labels)
        is_masked = mask is not None or excluded is not None
        best = usual = self.best(features, max(k, usual_k), exact, scan, mask, excluded)
        if k > usual_k and not exact and self._changes_normaliser(k, scan, is_masked):
            usual = self.best(features, usual_k, exact, scan, mask, excluded)
        normalisers = usual.unmasked_normalisers if is_masked else usual.normalisers
        if normalisers is None:  # A label's own probability does not depend on which others are allowed.
            usual = self.best(features, usual_k, exact, scan)
            normalisers = usual.normalisers

        log_probs = best.log_probs[:, :k]
        if normalisers is not best.normalisers:
            log_probs = log_probs + (best.normalisers - normalisers).nan_to_num(0, 0, 0)[:, None]
        result = TopK if best.exact and usual.exact else Searched
        log_odds = self.odds(log_probs, normalisers).detach()
        return result(F.logsigmoid(log_odds), best.labels[:, :k].contiguous())

    def _changes_normaliser(self, k: int, scan: bool, is_masked: bool) -> bool:
        """Whether a search for `k` labels finds another normaliser than one for `NORMALISER_K`."""
        method = self._choose(self.centre, NORMALISER_K, scan, is_masked, _is_exporting())
        if method is Method.BEAM:
            return k > fixed_beam(self, NORMALISER_K)
        return method in (Method.ADAPTIVE, Method.FULL_SCAN)

    def best(
        self,
        features: Tensor,
        k: int,
        exact: bool = False,
        scan: bool = False,
        mask: Tensor | None = None,
        excluded: Tensor | None = None,
    ) -> Best:
        """Return the `k` likeliest labels for `[n, hidden]` features, by the method that suits.

        Args:
            mask: `[labels]` or `[n, labels]`, true where a label is allowed. Probabilities are then among those, and if
                they are fewer than `k`, other labels follow with -inf.
            excluded: `[n, m]` checked ids that are forbidden too, padded with -100.
        """
        if mask is not None:
            mask = self._checked_mask(mask, features)
        return self._best(features, k, exact, scan, mask, excluded)

    def _best(
        self, features: Tensor, k: int, exact: bool, scan: bool, mask: Tensor | None, excluded: Tensor | None
    ) -> Best:
        compiling = torch.compiler.is_compiling()
        exporting = compiling and _is_exporting()
        is_masked = mask is not None or excluded is not None
        method = Method.EXACT if exact else self._choose(features, k, scan, is_masked, exporting)
        if method is Method.EXACT:
            found = self._exact_topk(features, k, mask, excluded)
        elif compiling and not exporting:
            found = _search_outside_the_graph(features.detach(), self._handle, k, scan, mask, excluded)
        elif method is Method.BEAM:
            found = self._beam_topk(features, k, fixed_beam(self, k))
        else:
            result = self._kernel_topk(features, k, method, mask, excluded)
            return Best(result[0], result[1], result[2], method is Method.SMALL, result.unmasked_normalisers)
        return Best(found[0], found[1], found[2], method is Method.EXACT or method is Method.SMALL)

    def _checked_mask(self, mask: Tensor, features: Tensor) -> Tensor:
        count = self.plan.num_labels
        n = features.shape[0]
        if mask.dtype != torch.bool or mask.shape not in ((count,), (1, count), (n, count)):
            raise ValueError(
                f"mask is {mask.dtype} of shape {tuple(mask.shape)}, but must be bool, [{count}] or [{n}, {count}]"
            )
        # Even a call that changes nothing would be a noticeable share of a search's time.
        if mask.ndim == 2 and mask.is_cpu and features.is_cpu:
            return mask
        return mask.to(features.device).reshape(-1, count)

    def beam_topk(self, features: Tensor, k: int, beam: int) -> TopK:
        return Searched(*self._beam_topk(features, k, beam)[:2])

    @torch.no_grad()
    def _exact_topk(self, features: Tensor, k: int, mask: Tensor | None, excluded: Tensor | None) -> Sequence[Tensor]:
        count = self.plan.num_labels
        if excluded is not None:
            step = max(1, MAX_MASK_BYTES // count)
            if not torch.compiler.is_compiling() and len(features) > step:
                chunks = (slice(start, start + step) for start in range(0, len(features), step))
                return joined(self._exact_topk(features[c], k, of_examples(mask, c), excluded[c]) for c in chunks)
            kept = allowed_mask(excluded, count)
            mask = kept if mask is None else kept & mask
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

    def _kernel_topk(
        self, features: Tensor, k: int, method: Method, mask: Tensor | None, excluded: Tensor | None
    ) -> SearchResult:
        """Search with a compiled kernel, and score every label for the examples that it leaves."""
        state = self.state
        scan = method is Method.FULL_SCAN
        settings = state.current.search
        settled_k = NORMALISER_K if self.plan.multi_label else MIN_K
        margin = EARLY_STOP_MARGINS[settings.early_stop] if settings and k <= settled_k else 0.0
        is_masked = mask is not None or excluded is not None
        with_unmasked = is_masked and (self.plan.multi_label or state.current.ood is not None)
        result = self._index(method, features).search(features, k, scan, mask, margin, with_unmasked, excluded)
        if result.saw_edit:  # Through memory that the weights share with something else, such as a NumPy array.
            state.invalidate()
            result = self._index(method, features).search(features, k, scan, mask, 0.0, with_unmasked, excluded)
        unfinished = result.unfinished
        if unfinished is None:
            return result
        features = features[unfinished]
        exact_parts = self._exact_topk(features, k, of_examples(mask, unfinished), of_examples(excluded, unfinished))
        for part, exact in zip(result[:3], exact_parts, strict=True):
            part[unfinished] = exact
        if result.unmasked_normalisers is not None:
            result.unmasked_normalisers[unfinished] = self._exact_topk(features, 1, None, None)[2]
        return result

    def _index(self, method: Method, features: Tensor) -> SearchIndex:
        """Return the index that a method reads. Replicas of a tree on several GPUs share their state, but not this."""
        is_small = method is Method.SMALL
        is_cascade = method is Method.CASCADE
        return self.state.cached((is_small, is_cascade, features.device), self._build_index, method)

    @torch.no_grad()
    def _build_index(self, method: Method) -> SearchIndex:
        rows = self.rows
        is_normalised = self.plan.options.normalize
        projection = self.projection if is_normalised else self.centre.new_empty(0, self.plan.width)
        weights = Weights(self.centre, projection, getattr(rows, "digits", rows.weight), rows.scales, rows.bias)
        if not self.centre.is_cpu:
            groups = self.placement.even_groups() if self.method(1) is Method.ADAPTIVE else None
            return gpu_kernels().GroupSearch(rows, groups, weights)
        # Numba takes a while to import.
        if method is Method.SMALL:
            from ...kernels.cpu.exact import ExactSearch

            return ExactSearch(weights)
        if method is Method.CASCADE:
            from ...kernels.cpu.cascade_index import CascadeSearch

            return CascadeSearch(rows, self.placement.even_groups(), weights)
        from ...kernels.cpu.prefilter import IndexedSearch

        typical_query = self.centre.new_zeros(self.plan.width) if is_normalised else self.centre
        # Other rows usually get a full scan, and a multi-label head visits too many groups to gain by it.
        reassign = is_normalised and not self.plan.multi_label
        return IndexedSearch(rows, self.placement.even_groups(), typical_query.float(), weights, reassign)


def _is_exporting() -> bool:
    return torch.compiler.is_exporting() and not torch.compiler.is_dynamo_compiling()


@functools.cache
def _cpu_ood_kernels() -> ModuleType:
    from ...kernels.cpu import ood  # Numba takes a while to import.

    return ood


_trees: weakref.WeakValueDictionary[int, Tree] = weakref.WeakValueDictionary()


@torch.library.custom_op("hf_mixradix::topk", mutates_args=(), tags=[torch.Tag.cudagraph_unsafe])
def _search_outside_the_graph(
    features: Tensor, tree: int, k: int, scan: bool, mask: Tensor | None, excluded: Tensor | None
) -> tuple[Tensor, Tensor, Tensor]:
    """The search as one step of a compiled graph, so that each call still looks for changes to the weights."""
    return _trees[tree].best(features, k, scan=scan, mask=mask, excluded=excluded)[:3]


@_search_outside_the_graph.register_fake
def _(
    features: Tensor, tree: int, k: int, scan: bool, mask: Tensor | None, excluded: Tensor | None
) -> tuple[Tensor, Tensor, Tensor]:
    log_probs = features.new_empty((features.shape[0], k), dtype=torch.float32)
    return log_probs, torch.empty_like(log_probs, dtype=torch.long), log_probs.new_empty(features.shape[0])
