"""What `hf-mixradix demo` runs: three small jobs that need no download."""

import transformers

from .directions import learn_directions
from .names import learn_names
from .tokens import learn_tokens


def run_demo(tokens: int, steps: int, names: int | None = None) -> None:
    """Run the jobs, and print their results.

    Args:
        tokens: How many each language model trains on.
        steps: The training steps of each head on the directions.
        names: How many of Unicode's character names to learn; by default all.
    """
    transformers.utils.logging.disable_progress_bar()
    transformers.set_seed(0)
    learn_tokens(tokens)
    print()
    learn_names(names)
    print()
    learn_directions(steps)
