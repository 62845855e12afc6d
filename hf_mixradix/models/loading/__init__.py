"""`from_pretrained`, for a saved mixed-radix model, a stock checkpoint, or a PEFT adapter of either."""

from .dispatch import load
from .new_head import with_new_head
from .stock import STOCK_MODELS

__all__ = ["STOCK_MODELS", "load", "with_new_head"]
