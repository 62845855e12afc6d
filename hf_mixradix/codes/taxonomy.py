"""Walking a label hierarchy that is given as a mapping from each name to its parent's."""

import graphlib
from collections.abc import Mapping

MAX_MESSAGE_LENGTH = 200


def find_cycle(parents: Mapping[str, str]) -> str | None:
    """Return a cycle in the hierarchy, written out for an error message, or None if there is none."""
    graph = {name: [parent] for name, parent in parents.items()}
    try:
        graphlib.TopologicalSorter(graph).prepare()
    except graphlib.CycleError as error:
        _, cycle = error.args
        return " > ".join(map(repr, cycle))[:MAX_MESSAGE_LENGTH]
    return None


def check_no_cycle(parents: Mapping[str, str]) -> None:
    cycle = find_cycle(parents)
    if cycle:
        raise ValueError(f"label_parents has a circle, {cycle}; give the top one the parent None")


def ancestors(name: str, parents: Mapping[str, str]) -> list[str]:
    """Return a label's parent, that one's parent, and so on up to the root."""
    found = []
    while name in parents:
        name = parents[name]
        found.append(name)
        if len(found) > len(parents):  # Some name has come twice.
            check_no_cycle(parents)
    return found
