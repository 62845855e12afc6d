"""What `hf-mixradix demo` runs: two small jobs that need no download."""

import transformers

from .directions import learn_directions
from .names import learn_names


def run_demo(steps: int, names: int | None = None) -> None:
    """Train on at most this many character `names`, and then for so many `steps` on directions."""
    transformers.utils.logging.disable_progress_bar()
    transformers.set_seed(0)
    learn_names(names)
    print()
    learn_directions(steps)
