"""The commands and their options. Each imports its work when it runs, so that help and usage errors need no torch."""

import dataclasses
import json
from pathlib import Path
from typing import TYPE_CHECKING

import click

from .. import __version__
from ..heads.digit_sizes import MAX_LOSS
from ..recipe.options import FitOptions
from ..tables.columns import Columns
from ..tables.files import check_free, check_output
from ..tables.formats.source import Reading
from ..tables.label_file import read_label_file
from ..tables.reading import InputTable
from .group import CommandGroup
from .options import (
    FRACTION,
    INPUT,
    INPUT_FILE,
    INPUT_HELP,
    OUTPUT_FILE,
    OUTPUT_FOLDER,
    POSITIVE,
    code_book_options,
    fit_options,
    output_dir_option,
    overwrite_option,
    table_options,
)
from .process import loading, run_in_own_process
from .training_files import TrainingSources

if TYPE_CHECKING:
    from ..serving.predictor import Predictor

OUTPUT_SUFFIXES = (".jsonl", ".csv", ".parquet", ".xlsx")
LISTED_SUFFIXES = f"{', '.join(OUTPUT_SUFFIXES[:-1])} or {OUTPUT_SUFFIXES[-1]}"


def run() -> None:
    """Run the command as a program. Call `main` instead from within another one."""
    run_in_own_process(main, "hf-mixradix")


def _load_predictor(source: str) -> "Predictor":
    with loading():
        from .predictor import Predictor, quiet_libraries

        quiet_libraries()
        return Predictor(source)


def _optional_table(file: Path | None, columns: Columns, reading: Reading) -> InputTable | None:
    return InputTable(file, columns, reading) if file else None


@click.group(cls=CommandGroup, context_settings={"show_default": True, "help_option_names": ["-h", "--help"]})
@click.version_option(__version__)
@click.option("--traceback", is_flag=True, help="Show where in the code an error arose.")
def main(traceback: bool) -> None:
    """Train, run and convert Transformers models that choose among very many labels."""


@main.command()
@click.argument("num_labels", type=click.IntRange(min=2))
@click.option("--hidden-size", type=POSITIVE, default=384, help="The width of the backbone's features.")
def plan(num_labels: int, hidden_size: int) -> None:
    """Show the heads for NUM_LABELS labels, beside a flat one."""
    from .plan import plan_table

    click.echo(plan_table(num_labels, hidden_size))


@main.command()
@click.option("--train-file", type=INPUT, help=INPUT_HELP)
@click.option("--validation-file", type=INPUT, help="The default is a part of the training rows.")
@click.option("--dataset", help="A data set on the Hub, in place of files.")
@table_options(labelled=True)
@code_book_options
@output_dir_option
@fit_options
@click.option("--resume", is_flag=True, help="Go on from the last whole checkpoint in the output folder.")
@overwrite_option
@click.option("--push-to-hub", metavar="USER/NAME", help="Upload the trained model to this repository.")
@click.option("--private", is_flag=True, help="Make a new repository private, whatever its owner's default.")
def train(
    train_file: Path | None,
    validation_file: Path | None,
    dataset: str | None,
    columns: Columns,
    reading: Reading,
    label_file: Path | None,
    label_sheet: str | None,
    output_dir: Path,
    options: FitOptions,
    resume: bool,
    overwrite: bool,
    push_to_hub: str | None,
    private: bool,
) -> None:
    """Train a classifier of texts or images."""
    if (train_file and dataset) or not (train_file or dataset or label_file):
        raise click.UsageError("give either --train-file or --dataset, or only a --label-file")
    check_free(output_dir, overwrite or resume, " or --resume")
    code_book = read_label_file(label_file, reading.encoding, label_sheet) if label_file else None
    files = TrainingSources(train_file, validation_file, dataset, code_book, columns, reading).read(options.seed)
    with loading():
        from .train import train_and_save

    summary = train_and_save(files, options, output_dir, resume, push_to_hub, private)
    if summary:
        click.echo(summary)


@main.command()
@click.argument("model")
@click.option("--train-file", type=INPUT, help=f"Corrected rows, and those of new codes. {INPUT_HELP}")
@click.option("--validation-file", type=INPUT, help="A fair sample of other rows, for new thresholds.")
@table_options(labelled=True)
@code_book_options
@click.option("--retire", metavar="LABEL", multiple=True, help="Never predict this label again. It can be repeated.")
@output_dir_option
@overwrite_option
def update(
    model: str,
    train_file: Path | None,
    validation_file: Path | None,
    columns: Columns,
    reading: Reading,
    label_file: Path | None,
    label_sheet: str | None,
    retire: tuple[str, ...],
    output_dir: Path,
    overwrite: bool,
) -> None:
    """Teach MODEL corrections, new codes and retired ones, without its training file."""
    if not (train_file or validation_file or label_file or retire):
        raise click.UsageError("give --train-file, --label-file, --retire or --validation-file")
    check_free(output_dir, overwrite)
    code_book = read_label_file(label_file, reading.encoding, label_sheet) if label_file else None
    corrections = _optional_table(train_file, columns, reading)
    validation = _optional_table(validation_file, columns, reading)
    predictor = _load_predictor(model)
    from .update import update_and_save

    click.echo(update_and_save(predictor, corrections, validation, code_book, retire, output_dir))


@main.command()
@click.argument("model")
@click.option("--validation-file", type=INPUT, help="A fair sample of unseen rows, for the size and new thresholds.")
@table_options(labelled=True)
@click.option(
    "--max-loss",
    type=FRACTION,
    help=f"The share of accuracy that may be lost on those rows. The default is {MAX_LOSS}.",
)
@click.option("--bits", type=click.FloatRange(0.5, 6), help="Choose the size: the mean for a label's weight.")
@output_dir_option
@overwrite_option
def compress(
    model: str,
    validation_file: Path | None,
    columns: Columns,
    reading: Reading,
    max_loss: float | None,
    bits: float | None,
    output_dir: Path,
    overwrite: bool,
) -> None:
    """Write MODEL's label rows and n-grams as digits, in a fraction of the bytes."""
    if max_loss and (bits or not validation_file):
        raise click.UsageError("--max-loss chooses the size on a --validation-file, so give one, and no --bits")
    check_free(output_dir, overwrite)
    validation = _optional_table(validation_file, columns, reading)
    predictor = _load_predictor(model)
    from .compress import compress_and_save

    click.echo(compress_and_save(predictor, validation, max_loss or MAX_LOSS, bits, output_dir))


@main.command()
@click.argument("model")
@click.option("--input-file", type=INPUT, required=True, help=INPUT_HELP)
@table_options(labelled=True)
@click.option("--report", type=OUTPUT_FILE, help="Write a self-contained HTML page here.")
@overwrite_option
def evaluate(
    model: str, input_file: Path, columns: Columns, reading: Reading, report: Path | None, overwrite: bool
) -> None:
    """Print MODEL's accuracy on a labelled file, as JSON."""
    check_output(report, input_file, overwrite)
    predictor = _load_predictor(model)
    from .evaluate import evaluate_file

    metrics = evaluate_file(predictor, InputTable(input_file, columns, reading), report)
    click.echo(json.dumps(metrics, indent=1))


@main.command()
@click.argument("model")
@click.option("--input-file", type=INPUT, required=True, help=INPUT_HELP)
@click.option(
    "--output-file", type=OUTPUT_FILE, help=f"A {LISTED_SUFFIXES} file. The default is JSON Lines on standard output."
)
@table_options(labelled=False)
@click.option("--top-k", type=POSITIVE, default=5, help="Labels for each row.")
@click.option(
    "--precision", type=FRACTION, help="Add a decision where this share of them is sure to be right, such as 0.95."
)
@click.option("--back-off", is_flag=True, help="Where no label is sure enough, decide on its deepest parent that is.")
@overwrite_option
def predict(
    model: str,
    input_file: Path,
    output_file: Path | None,
    columns: Columns,
    reading: Reading,
    top_k: int,
    precision: float | None,
    back_off: bool,
    overwrite: bool,
) -> None:
    """Write MODEL's best labels beside each row of a file, in order."""
    check_output(output_file, input_file, overwrite)
    if back_off and precision is None:
        raise click.UsageError("--back-off changes only decisions, so give --precision too")
    if output_file and output_file.suffix.lower() not in OUTPUT_SUFFIXES:
        raise ValueError(f"--output-file is {output_file}, but must end in {LISTED_SUFFIXES}")
    predictor = _load_predictor(model)
    from .predict import predict_file

    table = InputTable(input_file, dataclasses.replace(columns, others=True), reading)
    predict_file(predictor, table, output_file, top_k, precision, back_off)


@main.command()
@click.argument("model")
@output_dir_option
@click.option("--calibration-file", type=INPUT_FILE, help="Usual input texts. A language model can do without.")
@table_options(labelled=False)
@click.option(
    "--agreement", type=click.FloatRange(0, 1, min_open=True), default=0.995, help="With the original's top label."
)
@overwrite_option
def convert(
    model: str,
    output_dir: Path,
    calibration_file: Path | None,
    columns: Columns,
    reading: Reading,
    agreement: float,
    overwrite: bool,
) -> None:
    """Convert MODEL, a trained flat text classifier or causal language model."""
    check_free(output_dir, overwrite)
    texts = None
    if calibration_file:
        texts = [row.text for row in InputTable(calibration_file, columns, reading) if row.text.strip()]
    from ..recipe.deploying import convert_saved_model
    from .predictor import quiet_libraries

    quiet_libraries()
    converted = convert_saved_model(model, output_dir, texts, agreement)
    click.echo(f"Saved {output_dir}. {converted.conversion_report}")


@main.command()
@click.argument("model")
@click.option("--output-dir", type=OUTPUT_FOLDER, help="For the graph, the tokenizer, the labels and the thresholds.")
@click.option("--output-file", type=OUTPUT_FILE, help="For the graph alone, with the label names in a file beside it.")
@click.option("--top-k", type=POSITIVE, default=5, help="Labels for each input.")
@overwrite_option
def export(model: str, output_dir: Path | None, output_file: Path | None, top_k: int, overwrite: bool) -> None:
    """Export MODEL and its search as ONNX."""
    if bool(output_dir) == bool(output_file):
        raise click.UsageError("give either --output-dir or --output-file")
    if output_dir:
        check_free(output_dir, overwrite)
    if output_file:
        check_free(output_file, overwrite)
        check_free(output_file.with_suffix(".labels.json"), overwrite)
    from ..recipe.deploying import export_saved_model
    from .predictor import quiet_libraries

    quiet_libraries()
    export_saved_model(model, output_dir, output_file, top_k)


@main.command()
@click.option("--steps", type=POSITIVE, default=3000, help="For each of the two models of directions.")
@click.option("--names", type=click.IntRange(min=2), help="Learn only this many character names, and not all.")
def demo(steps: int, names: int | None) -> None:
    """Learn the names of Unicode's characters, and 360 directions from 17 outputs. It needs no download."""
    from ..demo import run_demo

    run_demo(steps, names)
