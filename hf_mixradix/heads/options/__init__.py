"""A head's options, and the plan of its shapes that follows from them. Nothing here imports torch."""

from .declarations import KINDS, MULTI_LABEL, OPTION_NAMES, PROBLEM_TYPES, HeadOptions, option_help
from .plan import MAX_DENSE_LABELS, SAMPLED_NEGATIVES, HeadPlan
from .planning import plan_head

__all__ = [
    "KINDS",
    "MAX_DENSE_LABELS",
    "MULTI_LABEL",
    "OPTION_NAMES",
    "PROBLEM_TYPES",
    "SAMPLED_NEGATIVES",
    "HeadOptions",
    "HeadPlan",
    "option_help",
    "plan_head",
]
