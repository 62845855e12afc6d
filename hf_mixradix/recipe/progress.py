"""Showing how far training has come, and how long it has left."""

from time import monotonic
from typing import Any

from transformers import (
    PrinterCallback,
    ProgressCallback,
    Trainer,
    TrainerCallback,
    TrainerControl,
    TrainerState,
    TrainingArguments,
)

from ..messages import progress, say

# Chosen by hand.
LOG_LINES = 10
MIN_SECONDS_BETWEEN_LINES = 5.0
MAX_IN_ONE_UNIT = 90
"""From this many seconds on a duration is given in minutes, and from this many minutes on in hours."""


def duration(seconds: float) -> str:
    if seconds < MAX_IN_ONE_UNIT:
        return f"{max(1, round(seconds))} s"
    minutes = seconds / 60
    if minutes < MAX_IN_ONE_UNIT:
        return f"{round(minutes)} min"
    return f"{minutes / 60:.1f} h"


class Progress(TrainerCallback):
    """A bar on a terminal. In a log it is a line for each tenth of the steps, after an early one with an estimate."""

    def __init__(self, title: str = "Training") -> None:
        self.title = title
        self.loss = ""

    def attach(self, trainer: Trainer) -> None:
        """Take the place of the Trainer's own bar, and of the dictionaries that it prints."""
        for stock in (PrinterCallback, ProgressCallback):
            trainer.remove_callback(stock)
        trainer.add_callback(self)

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        self.bar = progress(" steps", state.max_steps - state.global_step, self.title)
        self.first_step = state.global_step + 1
        self.last_line = -1

    def on_step_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any) -> None:
        self.bar.update()
        now = monotonic()
        if state.global_step == self.first_step:
            # The first step may include compiling, so the pace is measured from its end.
            self.start_time = now
            self.last_line_time = now
        elif self.bar.disable and state.global_step < state.max_steps:
            self._log_if_due(state.global_step, state.max_steps, now)

    def _log_if_due(self, step: int, steps: int, now: float) -> None:
        line = LOG_LINES * step // steps
        if line <= self.last_line or now - self.last_line_time < MIN_SECONDS_BETWEEN_LINES:
            return
        self.last_line = line
        self.last_line_time = now
        seconds_per_step = (now - self.start_time) / (step - self.first_step)
        time_left = duration(seconds_per_step * (steps - step))
        loss = f", {self.loss}" if self.loss else ""
        say(f"{self.title}: {step / steps:.0%} done, about {time_left} left{loss}.")

    def on_log(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any) -> None:
        logs = kwargs["logs"]
        if "loss" in logs:
            self.loss = f"loss {float(logs['loss']):.3g}"
            self.bar.set_postfix_str(self.loss, refresh=False)

    def on_train_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        self.bar.close()
