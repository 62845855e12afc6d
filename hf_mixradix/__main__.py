"""`python -m hf_mixradix`, the form of the command that `accelerate launch -m` takes."""

from .cli.main import run

run()
