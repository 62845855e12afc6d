"""The commands and their options. Each imports its work when it runs, so that help needs no torch."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from .. import __version__
from ..heads.options import KINDS, option_help

DEFAULT_MODEL = "sentence-transformers/all-MiniLM-L6-v2"
INPUT = click.Path(exists=True, dir_okay=False, path_type=Path)
OUTPUT = click.Path(dir_okay=False, path_type=Path)
FOLDER = click.Path(file_okay=False, path_type=Path)
POSITIVE = click.IntRange(min=1)
FORMATS = "CSV, TSV, JSON Lines, Parquet or xlsx; text files may be gzipped."


class _Commands(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except BrokenPipeError:
            raise
        except (ValueError, OSError, ImportError) as error:
            raise click.ClickException(str(error)) from error


def _reads_tables(command: Callable[..., None]) -> Callable[..., None]:
    command = click.option("--encoding", default="utf-8-sig", help="Of a text file, such as cp1252 or utf-16.")(command)
    return click.option("--text-column", help="The default is found by its name.")(command)


_label_column = click.option("--label-column", help="The default is found by its name.")
_overwrite = click.option("--overwrite", is_flag=True, help="Replace what is already there.")


@click.group(cls=_Commands, context_settings={"show_default": True, "help_option_names": ["-h", "--help"]})
@click.version_option(__version__)
def main() -> None:
    """Train, run and convert Transformers models that choose among very many labels."""


@main.command()
@click.argument("num_labels", type=click.IntRange(min=2))
@click.option("--hidden-size", type=POSITIVE, default=384, help="The width of the backbone's features.")
def plan(num_labels: int, hidden_size: int) -> None:
    """Show the heads for NUM_LABELS labels, beside a flat one."""
    from .plan import plan_table

    click.echo(plan_table(num_labels, hidden_size))


@main.command()
@click.option("--train-file", type=INPUT, help=FORMATS)
@click.option("--validation-file", type=INPUT, help="The default is a part of the training rows.")
@click.option("--dataset", help="A data set on the Hub, in place of files.")
@_reads_tables
@_label_column
@click.option("--model", default=DEFAULT_MODEL, help="A backbone or a saved model: a Hub id or a folder.")
@click.option("--output-dir", type=FOLDER, required=True)
@click.option("--freeze-backbone", is_flag=True, help="Train the head alone, on features that are computed once.")
@click.option("--epochs", type=click.FloatRange(min=0, min_open=True), help="The default follows the number of rows.")
@click.option("--batch-size", type=POSITIVE, help="For each device. The default follows the number of rows.")
@click.option("--learning-rate", type=click.FloatRange(min=0), help="The backbone's. The default follows its size.")
@click.option("--max-length", type=click.IntRange(min=4), default=256, help="Longer texts are cut to this many tokens.")
@click.option("--kind", type=click.Choice(KINDS), help=option_help("kind"))
@click.option("--rank", type=POSITIVE, help=option_help("rank"))
@click.option("--seed", default=42)
@click.option("--resume", is_flag=True, help="Go on from the last whole checkpoint in the output folder.")
@_overwrite
@click.option("--push-to-hub", metavar="USER/NAME", help="Upload the trained model to this repository.")
@click.option("--private", is_flag=True, help="Make a new repository private.")
def train(**options: Any) -> None:
    """Train a text classifier."""
    if bool(options["train_file"]) == bool(options["dataset"]):
        raise click.UsageError("give either --train-file or --dataset")
    from .training_data import TrainOptions, read_training_data

    checked = TrainOptions(**options)
    data = read_training_data(checked)
    from .train import train_model

    train_model(checked, data)


@main.command()
@click.argument("model")
@click.option("--input-file", type=INPUT, required=True, help=FORMATS)
@_reads_tables
@_label_column
@click.option("--report", type=OUTPUT, help="Write a self-contained HTML page here.")
def evaluate(model: str, input_file: Path, report: Path | None, **reading: Any) -> None:
    """Print MODEL's accuracy on a labelled file, as JSON."""
    from .evaluate import evaluate_file

    click.echo(json.dumps(evaluate_file(model, input_file, report, **reading), indent=1))


@main.command()
@click.argument("model")
@click.option("--input-file", type=INPUT, required=True, help=FORMATS)
@click.option("--output-file", type=OUTPUT, help="A .jsonl or .csv file. The default is JSON Lines on standard output.")
@_reads_tables
@click.option("--top-k", type=POSITIVE, default=5, help="Labels for each row.")
def predict(model: str, input_file: Path, output_file: Path | None, top_k: int, **reading: Any) -> None:
    """Write MODEL's best labels for each row of a file, in order."""
    from .predict import predict_file

    predict_file(model, input_file, output_file, top_k, **reading)


@main.command()
@click.argument("model")
@click.option("--output-dir", type=FOLDER, required=True)
@click.option("--calibration-file", type=INPUT, help="Usual input texts. A language model can do without.")
@_reads_tables
@click.option(
    "--agreement", type=click.FloatRange(0, 1, min_open=True), default=0.995, help="With the original's top label."
)
@_overwrite
def convert(
    model: str, output_dir: Path, calibration_file: Path | None, agreement: float, overwrite: bool, **reading: Any
) -> None:
    """Convert MODEL, a trained flat text classifier or causal language model."""
    from .files import check_free

    check_free(output_dir, overwrite)
    from .deploy import convert_model

    click.echo(convert_model(model, output_dir, calibration_file, agreement, **reading))


@main.command()
@click.argument("model")
@click.option("--output-file", type=OUTPUT, required=True)
@click.option("--top-k", type=POSITIVE, default=5, help="Labels for each input.")
@_overwrite
def export(model: str, output_file: Path, top_k: int, overwrite: bool) -> None:
    """Export MODEL and its search as ONNX, with its label names in a file beside it."""
    from .files import check_free

    check_free(output_file, overwrite)
    from .deploy import export_model

    export_model(model, output_file, top_k)


@main.command()
@click.option("--steps", type=POSITIVE, default=3000, help="For each of the two models.")
def demo(steps: int) -> None:
    """Learn 360 directions with a flat head and with 17 outputs. It needs no download."""
    from ..demo import run_demo

    run_demo(steps)
