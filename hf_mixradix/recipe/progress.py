"""Showing how far training has come, and how long it has left."""

from time import monotonic
from typing import Any

from transformers import PrinterCallback, ProgressCallback, Trainer, TrainerCallback

from ..messages import progress, say

LINES = 10
LEAST_PAUSE = 5.0
"""Seconds between two lines."""


def duration(seconds: float) -> str:
    if seconds < 90:
        return f"{max(1, round(seconds))} s"
    return f"{round(seconds / 60)} min" if seconds < 90 * 60 else f"{seconds / 3600:.1f} h"


class Progress(TrainerCallback):
    """A bar on a terminal. In a log it is a line for each tenth of the steps, after an early one with an estimate."""

    def __init__(self, title: str = "Training") -> None:
        self.title, self.loss = title, ""

    def attach(self, trainer: Trainer) -> None:
        """Take the place of the Trainer's own bar and dictionaries."""
        for stock in (PrinterCallback, ProgressCallback):
            trainer.remove_callback(stock)
        trainer.add_callback(self)

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self.bar = progress(" steps", state.max_steps - state.global_step, self.title)
        self.first_step, self.line = state.global_step + 1, -1

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self.bar.update()
        now, step, steps = monotonic(), state.global_step, state.max_steps
        if step == self.first_step:  # It may include compiling, so the pace is measured from its end.
            self.started = self.said = now
        elif self.bar.disable and step < steps and LINES * step // steps > self.line and now - self.said >= LEAST_PAUSE:
            self.line, self.said = LINES * step // steps, now
            left = (now - self.started) / (step - self.first_step) * (steps - step)
            say(f"{self.title}: {step / steps:.0%} done, about {duration(left)} left{self.loss and ', '}{self.loss}.")

    def on_log(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if "loss" in kwargs["logs"]:
            self.loss = f"loss {float(kwargs['logs']['loss']):.3g}"
            self.bar.set_postfix_str(self.loss, refresh=False)

    def on_train_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self.bar.close()
