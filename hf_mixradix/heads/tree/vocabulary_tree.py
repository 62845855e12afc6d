"""The tree of a vocabulary of digits. It has no routing: a search follows the tokens' own leading digits."""

from typing import TYPE_CHECKING, cast

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ...kernels.devices import is_transformed
from ..scorer import Searched, TopK
from .tree import Tree
from .vocabulary_table import VocabularyTable

if TYPE_CHECKING:
    from ...kernels.cpu.vocabulary import CellIndex

# Chosen by hand.
MIN_SEARCHED_TOKENS = 2**18
"""Fewer are all scored, in about a millisecond."""
MAX_SEARCHED_K = 2**12
"""Counting the tokens that are excluded."""


class VocabularyTree(Tree):
    """Searches a large vocabulary on a CPU. In any other case it scores every token, as its base class does."""

    def topk(
        self,
        features: Tensor,
        k: int,
        exact: bool = False,
        scan: bool = False,
        mask: Tensor | None = None,
        excluded: Tensor | None = None,
    ) -> TopK:
        is_eager_cpu = features.is_cpu and not torch.compiler.is_compiling() and not is_transformed()
        if is_eager_cpu and not (exact or scan) and mask is None and self.plan.num_labels >= MIN_SEARCHED_TOKENS:
            found = self._search(features, k, excluded)
            if found is not None:
                return found
        return super().topk(features, k, exact, scan, mask, excluded)

    @torch.no_grad()
    def _search(self, features: Tensor, k: int, excluded: Tensor | None) -> TopK | None:
        """Return None if too many tokens are asked for, or a logit is not finite."""
        if excluded is None:
            excluded = torch.zeros(1, 0, dtype=torch.long)
        self.state.refresh()
        index = self.state.cached("cells", self._build_cells)
        digit_logits = F.linear(features, self.rows.weight).float().numpy()
        if k + excluded.shape[1] > min(MAX_SEARCHED_K, len(index.tokens)) or not np.isfinite(digit_logits).all():
            return None
        exclusions = excluded.expand(len(features), -1).numpy()
        found = [index.search(logits, k, ids[ids >= 0]) for logits, ids in zip(digit_logits, exclusions, strict=True)]
        log_probs = np.stack([one.logits - np.float32(one.normaliser) for one in found])
        tokens = np.stack([one.tokens for one in found])
        return Searched(torch.from_numpy(log_probs), torch.from_numpy(tokens).long())

    def _build_cells(self) -> "CellIndex":
        from ...kernels.cpu.vocabulary import CellIndex  # Numba takes a while to import.

        table = cast(VocabularyTable, self.rows)
        return CellIndex(table.codes, table.bias, self.live, table.radix)
