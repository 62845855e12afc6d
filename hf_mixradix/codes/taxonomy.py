"""The labels' parents, as a mapping from a name to its parent's."""

import graphlib
from collections.abc import Mapping


def circle(parents: Mapping[str, str]) -> str | None:
    """Return a circle of parents, spelt out for a message, if there is one."""
    try:
        graphlib.TopologicalSorter({name: [parent] for name, parent in parents.items()}).prepare()
    except graphlib.CycleError as error:
        return " > ".join(map(repr, error.args[1]))[:200]
    return None


def ancestors(name: str, parents: Mapping[str, str]) -> list[str]:
    """Return a label's parent, that one's parent, and so on."""
    found = [name]
    while found[-1] in parents:
        found.append(parents[found[-1]])
    return found[1:]
