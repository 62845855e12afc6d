"""What `from_flat` tells of the model that it has converted."""

from dataclasses import dataclass


@dataclass(frozen=True)
class ConversionReport:
    """How a converted model searches, and what that was measured to cost and to gain."""

    beam_width: int
    """The fixed beam of an exported graph."""
    screened: bool
    """Whether the search is a full scan, which gives every label a rough score and passes over none."""
    agreement: float
    """How often the converted model picked the original's top label, on inputs held out from the fit."""
    held_out: int
    """The number of those inputs."""
    speed_up: float
    """Of the head alone, at batch size 1."""
    warning: str | None

    def __str__(self) -> str:
        method = "Scanning every label" if self.screened else "Searching"
        summary = (
            f"{method}: {self.agreement:.2%} agreement on {self.held_out:,} held-out inputs; "
            f"the head is {self.speed_up:.1f}x as fast."
        )
        return f"{summary} {self.warning}" if self.warning else summary
