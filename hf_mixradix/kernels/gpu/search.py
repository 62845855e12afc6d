"""The search on a GPU, as Triton kernels of fixed shapes that read nothing back.

Groups are scored from the live rows, on the tensor cores and in 16 bits, and only each group's best logit is kept.
The best groups are then scored again in fp32. `bounds` explains which groups are scored at all.
"""

from typing import Any

import torch
import torch.nn.functional as F
import triton
from torch import Tensor

from .. import reference
from ..bounds import LEAST_K, Found, Rows, Weights, members, sample_of, summarise
from .groups import ROWS_AT_ONCE, score_directions, score_groups, set_bar
from .queries import _prepare, _project
from .topk import _finish

SPARE_GROUPS = 2
"""Scored again beyond the `k` needed, since 16 bits may reorder near ties."""
MOST_TILES = 2048
"""One program ranks an example's tiles, so a tile grows with the number of groups."""


class GroupSearch:
    """A tree's search over its live rows.

    Args:
        groups: `[groups, 16 or 32]` labels, padded with -1. Without them every label is scored, and nothing is kept
            that a change to the weights could outdate.
    """

    def __init__(self, rows: Rows, groups: Tensor | None, live: Weights) -> None:
        self.live, self.groups = Weights(*(tensor.detach().contiguous() for tensor in live)), groups
        self.half = torch.bfloat16 if live.rows.dtype == torch.bfloat16 else torch.float16
        if groups is not None:
            self.mean_row = sample_of(rows).mean(0)
            homes, summary = summarise(rows, groups, self.mean_row, torch.zeros_like(self.mean_row))
            groups = members(homes, len(summary.slopes), groups.shape[1])[0]
            # Similar groups are wanted together, so they are dealt to different programs.
            order = torch.randperm(len(groups), generator=torch.Generator().manual_seed(0)).to(groups.device)
            padding = -len(groups) % ROWS_AT_ONCE.value
            self.groups = F.pad(groups[order], (0, 0, 0, padding), value=-1)
            self.directions = F.pad(summary.directions[order], (0, 0, 0, padding)).to(self.half)
            empty = self.mean_row.new_tensor([1, reference.NO_LABEL, 0, reference.NO_LABEL, 0])
            self.terms = torch.cat([torch.stack(summary[1:6])[:, order], empty[:, None].expand(-1, padding)], 1)
        self.count = -(-len(live.rows) // 32) if self.groups is None else len(self.groups)

    def search(self, features: Tensor, k: int, scan: bool, mask: None = None, haste: float = 0.0) -> Found:
        """Return the best `k` labels for `[n, hidden]` features. These kernels take no mask and no haste."""
        n, step = features.shape[0], max(128, 2**26 // self.count)
        if n > step:
            found: Any = reference.joined(self.search(piece, k, scan)[:3] for piece in features.split(step))
        else:
            found = self._launch(features, k, scan)
        return Found(*found)

    def _launch(self, features: Tensor, k: int, scan: bool) -> tuple[Tensor, ...]:
        count = self.count
        (centre, projection, rows, scales, bias), features = self.live, features.contiguous()
        (n, hidden), (labels, width), widens = features.shape, rows.shape, self.groups is not None and not scan
        size = 32 if self.groups is None else self.groups.shape[1]
        examples = min(128, max(16, triton.next_power_of_2(n)))
        per_tile = max(ROWS_AT_ONCE.value // size, triton.next_power_of_2(-(-count // MOST_TILES)))
        tiles, kept = -(-count // per_tile), max(8, triton.next_power_of_2(k + SPARE_GROUPS))
        table: dict[str, Any] = {
            "rows": rows,
            "scales": scales if len(scales) else None,
            "bias": bias,
            "groups": self.groups,
        }
        table |= {"count": count, "num_labels": labels, "WIDTH": width, "SIZE": size}

        def empty(*shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
            return features.new_empty(shape, dtype=dtype)

        raw, queries, halves, state = features, empty(n, width), empty(n, width, dtype=self.half), empty(n, 4)
        if len(projection):
            raw = empty(n, width)
            _project[-(-n // 16), -(-width // 16)](features, centre, projection, raw, n, hidden, width)
        mean_row, block = self.mean_row if widens else None, triton.next_power_of_2(width)
        _prepare[(n,)](raw, mean_row, queries, halves, state, bool(len(projection)), width, block)
        directions, terms, batches = None, self.terms if widens else None, -(-n // examples)
        if widens:
            parts = count // ROWS_AT_ONCE.value
            directions, winners = empty(n, count, dtype=torch.float16), empty(n, parts, dtype=torch.long)
            score_directions[(parts * batches,)](
                halves, self.directions, terms, directions, winners, n, count, width, examples, num_warps=8
            )
            most = max(kept, triton.next_power_of_2(parts))
            set_bar[(n,)](
                queries, directions, terms, winners, state, max(k, LEAST_K), **table, PARTS=most, KEPT=kept, num_warps=8
            )
        maxima, tile_maxima, tile_totals = empty(n, tiles * per_tile), empty(n, tiles), empty(n, tiles)
        outputs = maxima, tile_maxima, tile_totals, tiles
        score_groups[(tiles * batches,)](
            halves,
            directions,
            terms,
            state,
            *outputs,
            n,
            **table,
            EXAMPLES=examples,
            PER_TILE=per_tile,
            **_tuning(examples, rows),
        )
        found, most = (empty(n, k), empty(n, k, dtype=torch.long), empty(n)), max(kept, triton.next_power_of_2(tiles))
        _finish[(n,)](queries, *outputs, *found, k, **table, TILES=most, PER_TILE=per_tile, KEPT=kept, num_warps=8)
        return found


def _tuning(examples: int, rows: Tensor) -> dict[str, int]:
    return {"DEPTH": 32 if rows.dtype == torch.float32 else 64, "num_warps": 8 if examples > 64 else 4, "num_stages": 3}
