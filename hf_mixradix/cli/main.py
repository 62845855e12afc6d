"""The commands and their options. Each imports its work when it runs, so that help needs no torch."""

import dataclasses
import functools
import json
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, cast

import click

from .. import __version__
from ..heads.digit_sizes import MAX_LOSS
from ..heads.options import KINDS, option_help
from ..recipe.data import DEFAULT_MODEL, NGRAMS, USUAL_LENGTH, TrainOptions, read_training_data
from ..tables.columns import Columns
from ..tables.files import check_free, check_output, cleaning_up_on_sigterm
from ..tables.formats.detect import FORMATS
from ..tables.formats.source import Reading
from ..tables.label_file import read_label_file
from ..tables.reading import InputTable
from .process import Process, is_whole_process, loading

INPUT = click.Path(exists=True, allow_dash=True, path_type=Path)
FILE = click.Path(exists=True, dir_okay=False, allow_dash=True, path_type=Path)
OUTPUT = click.Path(dir_okay=False, path_type=Path)
FOLDER = click.Path(file_okay=False, path_type=Path)
POSITIVE = click.IntRange(min=1)
ENDINGS = ".jsonl, .csv, .parquet or .xlsx"
FILES = "A table or a text file (see --format), - for standard input, or a folder of images."


class _Commands(click.Group):
    def __call__(self, *args: Any, **options: Any) -> Any:
        if args or not is_whole_process():
            return super().__call__(*args, **options)
        process = Process()
        try:
            return super().__call__(obj=process, **options)
        except SystemExit as end:
            process.succeeded = not end.code
            raise

    def invoke(self, ctx: click.Context) -> Any:
        try:
            with cleaning_up_on_sigterm():
                return super().invoke(ctx)
        except (BrokenPipeError, click.ClickException, click.Abort, click.exceptions.Exit):
            raise
        except Exception as error:
            if ctx.params["traceback"]:
                raise
            if isinstance(error, ValueError | OSError | ImportError):
                raise click.ClickException(str(error)) from error
            # Libraries have their own types for a damaged file or a full disk, and torch.save names neither.
            hint = "a checkpoint could not be written or read; is the disk full? " * ("inline_container" in str(error))
            raise click.ClickException(
                f"{hint}{error} ({type(error).__name__}; `hf-mixradix --traceback` shows where)"
            ) from error


def _encoding(_context: click.Context, _option: click.Parameter, name: str) -> str:
    try:
        "".encode(name)
    except LookupError:
        raise click.BadParameter(f"{name!r} is unknown; use a Python codec, such as cp1252 or utf-16") from None
    return name


def _delimiter(_context: click.Context, _option: click.Parameter, mark: str | None) -> str | None:
    mark = "\t" if mark in ("tab", r"\t") else mark
    if mark is not None and (len(mark) != 1 or mark in '"\r\n'):
        raise click.BadParameter(f"{mark!r} cannot separate cells; give one character, or the word tab")
    return mark


def _separator(_context: click.Context, _option: click.Parameter, mark: str | None) -> str | None:
    if mark == "":
        raise click.BadParameter("it is empty; give what stands between two labels, such as ';'")
    return {"tab": "\t", r"\t": "\t", r"\n": "\n"}.get(mark or "", mark)


def _reads_tables(labelled: bool) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Add the options for input files, and hand them to the command as `columns` and `reading`."""
    column = "A name, or a number from 1 if there is no header. The default is found by its name."
    label_options = [
        click.option("--label-column", help=column),
        click.option("--label-separator", callback=_separator, help="Between the labels in one cell, such as ';'."),
        click.option(
            "--whole-labels", is_flag=True, help="Each label cell is one label, even if it looks like a list."
        ),
    ]
    options = [
        click.option("--text-column", multiple=True, help=f"{column} Repeat it to join several."),
        *(label_options if labelled else []),
        click.option(
            "--format", type=click.Choice(FORMATS), help="The default follows the file's name or first lines."
        ),
        click.option("--encoding", default=Reading.encoding, callback=_encoding, help="Such as cp1252 or utf-16."),
        click.option("--sheet", help="Of a workbook that has several tables."),
        click.option("--header-row", type=click.IntRange(min=0), help="The header's line or row, or 0 for none."),
        click.option("--delimiter", callback=_delimiter, help="Between cells: a character, or tab."),
        click.option("--quotes/--no-quotes", default=None, help="Whether quotation marks enclose cells."),
        click.option("--skip-bad-rows", is_flag=True, help="List the rows that cannot be used, and go on."),
    ]

    def decorate(command: Callable[..., None]) -> Callable[..., None]:
        @functools.wraps(command)
        def gathered(**flags: Any) -> None:
            asked = {role: flags.pop(f"{role}_column") for role in ("text", "label")[: 1 + labelled]}
            flags["multi_label"] = False if flags.pop("whole_labels", False) else None
            reading = Reading(**{field.name: flags.pop(field.name, None) for field in dataclasses.fields(Reading)})
            if reading.label_separator and reading.multi_label is False:
                raise click.UsageError("give either --label-separator or --whole-labels")
            command(columns=Columns(asked), reading=reading, **flags)

        return functools.reduce(lambda inner, option: option(inner), reversed(options), cast(Any, gathered))

    return decorate


def _reads_code_book(command: Callable[..., None]) -> Callable[..., None]:
    book = click.option("--label-file", type=FILE, help="A code book, with the columns label, text and maybe parent.")
    return book(click.option("--label-sheet", help="The code book's, in a workbook that has several tables.")(command))


def _predictor(source: str) -> Any:
    with loading():
        from .predictor import Predictor, quiet_libraries

        quiet_libraries()
        return Predictor(source)


_overwrite = click.option("--overwrite", is_flag=True, help="Replace what is already there.")


@click.group(cls=_Commands, context_settings={"show_default": True, "help_option_names": ["-h", "--help"]})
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
@click.option("--train-file", type=INPUT, help=FILES)
@click.option("--validation-file", type=INPUT, help="The default is a part of the training rows.")
@click.option("--dataset", help="A data set on the Hub, in place of files.")
@_reads_tables(labelled=True)
@_reads_code_book
@click.option(
    "--model",
    help=f"A backbone or a saved model, by Hub id or folder; or ngrams. The default is ngrams or {DEFAULT_MODEL}.",
)
@click.option(
    "--ngrams/--no-ngrams",
    default=None,
    help="Whether the model reads n-grams beside the backbone. The default is chosen on held-out rows.",
)
@click.option("--output-dir", type=FOLDER, required=True)
@click.option("--freeze-backbone", is_flag=True, help="Train the head alone, on features that are computed once.")
@click.option("--epochs", type=click.FloatRange(min=0, min_open=True), help="The default follows the number of rows.")
@click.option("--batch-size", type=POSITIVE, help="For each device. The default follows the number of rows.")
@click.option("--learning-rate", type=click.FloatRange(min=0), help="The backbone's. The default follows its size.")
@click.option(
    "--max-length",
    type=click.IntRange(min=4),
    help=f"Longer texts are cut to this many tokens. The default is {USUAL_LENGTH}, or for ngrams 4096 characters.",
)
@click.option("--kind", type=click.Choice(KINDS), help=option_help("kind"))
@click.option("--rank", type=POSITIVE, help=option_help("rank"))
@click.option("--seed", default=42)
@click.option("--resume", is_flag=True, help="Go on from the last whole checkpoint in the output folder.")
@_overwrite
@click.option("--push-to-hub", metavar="USER/NAME", help="Upload the trained model to this repository.")
@click.option("--private", is_flag=True, help="Make a new repository private, whatever its owner's default.")
def train(**options: Any) -> None:
    """Train a classifier of texts or images."""
    sources = bool(options["train_file"]) + bool(options["dataset"])
    if sources > 1 or not (sources or options["label_file"]):
        raise click.UsageError("give either --train-file or --dataset, or only a --label-file")
    if options["model"] == NGRAMS and options["freeze_backbone"]:
        raise click.UsageError("--model ngrams starts with nothing learnt, so leave out --freeze-backbone")
    if options["model"] == NGRAMS and options["ngrams"] is False:
        raise click.UsageError("--model ngrams reads nothing else, so leave out --no-ngrams or choose a backbone")
    checked = TrainOptions(**options)
    data = read_training_data(checked)
    from .train import train_model

    if said := train_model(checked, data):
        click.echo(said)


@main.command()
@click.argument("model")
@click.option("--train-file", type=INPUT, help=f"Corrected rows, and those of new codes. {FILES}")
@click.option("--validation-file", type=INPUT, help="A fair sample of other rows, for new thresholds.")
@_reads_tables(labelled=True)
@_reads_code_book
@click.option("--retire", metavar="LABEL", multiple=True, help="Never predict this label again. It can be repeated.")
@click.option("--output-dir", type=FOLDER, required=True)
@_overwrite
def update(
    model: str, retire: tuple[str, ...], output_dir: Path, columns: Columns, reading: Reading, **flags: Any
) -> None:
    """Teach MODEL corrections, new codes and retired ones, without its training file."""
    files, book = (flags["train_file"], flags["validation_file"]), flags["label_file"]
    if not (any(files) or book or retire):
        raise click.UsageError("give --train-file, --label-file, --retire or --validation-file")
    check_free(output_dir, flags["overwrite"])
    book = book and read_label_file(book, reading.encoding, flags["label_sheet"])
    corrections, validation = (file and InputTable(file, columns, reading) for file in files)
    predictor = _predictor(model)
    from .update import update_model

    click.echo(update_model(predictor, corrections, validation, book, retire, output_dir))


@main.command()
@click.argument("model")
@click.option("--validation-file", type=INPUT, help="A fair sample of unseen rows, for the size and new thresholds.")
@_reads_tables(labelled=True)
@click.option(
    "--max-loss",
    type=click.FloatRange(0, 1, min_open=True, max_open=True),
    help=f"The share of accuracy that may be lost on those rows. The default is {MAX_LOSS}.",
)
@click.option("--bits", type=click.FloatRange(0.5, 6), help="Choose the size: the mean for a label's weight.")
@click.option("--output-dir", type=FOLDER, required=True)
@_overwrite
def compress(
    model: str,
    max_loss: float | None,
    bits: float | None,
    output_dir: Path,
    columns: Columns,
    reading: Reading,
    **flags: Any,
) -> None:
    """Write MODEL's label rows and n-grams as digits, in a fraction of the bytes."""
    if max_loss and (bits or not flags["validation_file"]):
        raise click.UsageError("--max-loss chooses the size on a --validation-file, so give one, and no --bits")
    check_free(output_dir, flags["overwrite"])
    validation = flags["validation_file"] and InputTable(flags["validation_file"], columns, reading)
    predictor = _predictor(model)
    from .compress import compress_model

    click.echo(compress_model(predictor, validation, max_loss or MAX_LOSS, bits, output_dir))


@main.command()
@click.argument("model")
@click.option("--input-file", type=INPUT, required=True, help=FILES)
@_reads_tables(labelled=True)
@click.option("--report", type=OUTPUT, help="Write a self-contained HTML page here.")
@_overwrite
def evaluate(
    model: str, input_file: Path, report: Path | None, overwrite: bool, columns: Columns, reading: Reading
) -> None:
    """Print MODEL's accuracy on a labelled file, as JSON."""
    check_output(report, input_file, overwrite)
    predictor = _predictor(model)
    from .evaluate import evaluate_file

    click.echo(json.dumps(evaluate_file(predictor, InputTable(input_file, columns, reading), report), indent=1))


@main.command()
@click.argument("model")
@click.option("--input-file", type=INPUT, required=True, help=FILES)
@click.option("--output-file", type=OUTPUT, help=f"A {ENDINGS} file. The default is JSON Lines on standard output.")
@_reads_tables(labelled=False)
@click.option("--top-k", type=POSITIVE, default=5, help="Labels for each row.")
@click.option(
    "--precision",
    type=click.FloatRange(0, 1, min_open=True, max_open=True),
    help="Add a decision where this share of them is sure to be right, such as 0.95.",
)
@click.option("--back-off", is_flag=True, help="Where no label is sure enough, decide on its deepest parent that is.")
@_overwrite
def predict(
    model: str,
    input_file: Path,
    output_file: Path | None,
    top_k: int,
    precision: float | None,
    back_off: bool,
    overwrite: bool,
    columns: Columns,
    reading: Reading,
) -> None:
    """Write MODEL's best labels beside each row of a file, in order."""
    check_output(output_file, input_file, overwrite)
    if back_off and precision is None:
        raise click.UsageError("--back-off changes only decisions, so give --precision too")
    if output_file and output_file.suffix.lower() not in re.findall(r"\.\w+", ENDINGS):
        raise ValueError(f"--output-file is {output_file}, but must end in {ENDINGS}")
    predictor = _predictor(model)
    from .predict import predict_file

    table = InputTable(input_file, dataclasses.replace(columns, others=True), reading)
    predict_file(predictor, table, output_file, top_k, precision, back_off)


@main.command()
@click.argument("model")
@click.option("--output-dir", type=FOLDER, required=True)
@click.option("--calibration-file", type=FILE, help="Usual input texts. A language model can do without.")
@_reads_tables(labelled=False)
@click.option(
    "--agreement", type=click.FloatRange(0, 1, min_open=True), default=0.995, help="With the original's top label."
)
@_overwrite
def convert(
    model: str,
    output_dir: Path,
    calibration_file: Path | None,
    agreement: float,
    overwrite: bool,
    columns: Columns,
    reading: Reading,
) -> None:
    """Convert MODEL, a trained flat text classifier or causal language model."""
    check_free(output_dir, overwrite)
    from .deploy import convert_model

    calibration = InputTable(calibration_file, columns, reading) if calibration_file else None
    click.echo(convert_model(model, output_dir, calibration, agreement))


@main.command()
@click.argument("model")
@click.option("--output-dir", type=FOLDER, help="For the graph, the tokenizer, the labels and the thresholds.")
@click.option("--output-file", type=OUTPUT, help="For the graph alone, with the label names in a file beside it.")
@click.option("--top-k", type=POSITIVE, default=5, help="Labels for each input.")
@_overwrite
def export(model: str, output_dir: Path | None, output_file: Path | None, top_k: int, overwrite: bool) -> None:
    """Export MODEL and its search as ONNX."""
    if bool(output_dir) == bool(output_file):
        raise click.UsageError("give either --output-dir or --output-file")
    for path in filter(None, [output_dir, output_file, output_file and output_file.with_suffix(".labels.json")]):
        check_free(path, overwrite)
    from .deploy import export_model

    export_model(model, output_dir, output_file, top_k)


@main.command()
@click.option("--steps", type=POSITIVE, default=3000, help="For each of the two models of directions.")
@click.option("--names", type=click.IntRange(min=2), help="Learn only this many character names, and not all.")
def demo(steps: int, names: int | None) -> None:
    """Learn the names of Unicode's characters, and 360 directions from 17 outputs. It needs no download."""
    from ..demo import run_demo

    run_demo(steps, names)
