"""Reaching a module through the wrapper that PEFT puts in its place."""

from collections.abc import Callable
from typing import Concatenate, TypeVar

from torch import nn

Module = TypeVar("Module", bound=nn.Module)


def unwrapped(module: nn.Module, method: Callable[Concatenate[Module, ...], object]) -> Module:
    """Return the module itself or, if it is a wrapper, the copy inside it that is in use.

    PEFT's wrapper holds the original module and one copy for each adapter. It forwards any attribute that it lacks to
    the active one, so a method that is looked up on the wrapper comes back bound to that copy. This takes one lookup,
    does not import PEFT, and follows `set_adapter` and `disable_adapter`.

    Args:
        method: A public method of the wrapped class that `nn.Module` does not have.
    """
    return getattr(module, method.__name__).__self__
