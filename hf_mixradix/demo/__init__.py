"""What `hf-mixradix demo` runs: two small jobs that need no download."""

import transformers

from .directions import learn_directions
from .names import learn_names


def run_demo(steps: int, names: int | None = None) -> None:
    """Run both jobs, and print their results.

    Args:
        steps: The training steps of each head on the directions.
        names: How many of Unicode's character names to learn; by default all.
    """
    transformers.utils.logging.disable_progress_bar()
    transformers.set_seed(0)
    learn_names(names)
    print()
    learn_directions(steps)
