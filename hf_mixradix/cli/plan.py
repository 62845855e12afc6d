"""The table that `plan` prints."""

from ..codes.planner import plan_radices
from ..heads.digit_sizes import DEFAULT_BITS, compressed_bytes
from ..heads.options import HeadOptions, HeadPlan, plan_head

HEADER = ["head", "radices", "outputs", "parameters", "of flat", "multiplications", "of flat"]
TEXT_COLUMNS = 2
"""These come first, and are aligned on the left."""
FLOAT_BYTES = 4
FEW_BITS = 2


def plan_table(num_labels: int, hidden_size: int) -> str:
    flat_parameters = (hidden_size + 1) * num_labels
    flat_work = hidden_size * num_labels

    def row(name: str, radices: tuple[int, ...], outputs: int, parameters: int, work: int) -> list[str]:
        size_cells = [f"{parameters:,}", f"{100 * parameters / flat_parameters:.3g}%"]
        work_cells = [f"{work:,}", f"{100 * work / flat_work:.3g}%"]
        return [name, " x ".join(map(str, radices)), f"{outputs:,}", *size_cells, *work_cells]

    rows = [HEADER, row("flat", (num_labels,), num_labels, flat_parameters, flat_work)]
    notes = [f"Outputs and multiplications are for one prediction at hidden size {hidden_size}."]
    for name, options in _heads(num_labels).items():
        try:
            plan = plan_head(hidden_size, num_labels, options)
        except ValueError as error:
            notes.append(f"No {name}: {error}.")
            continue
        outputs = plan.outputs_scored(plan.default_beam)
        projection_work = hidden_size * plan.width if plan.projected else 0
        rows.append(row(name, plan.radices, outputs, plan.num_parameters, projection_work + outputs * plan.width))
        if plan.has_rows:
            notes.append(_size_note(plan, flat_parameters))
            if outputs == num_labels:
                notes.append("With so few labels a tree scores them all, and is no faster than a flat head.")
    notes.append("A chained or independent head's figures are for one path: a sample, or a training example.")
    return "\n".join([*_aligned(rows), "", *notes])


def _heads(num_labels: int) -> dict[str, HeadOptions]:
    equal_axes = plan_radices(num_labels, 2, uniform=True)
    return {
        "tree (the default)": HeadOptions(),
        "chained (the default for ordered labels)": HeadOptions(label_order="linear"),
        "independent": HeadOptions(kind="independent", label_order="linear"),
        "independent, 2 equal axes": HeadOptions(kind="independent", label_order="linear", radices=equal_axes),
    }


def _size_note(tree: HeadPlan, flat_parameters: int) -> str:
    flat = _megabytes(FLOAT_BYTES * flat_parameters)
    compressed = _megabytes(compressed_bytes(tree, DEFAULT_BITS))
    if tree.takes_digits:
        compressed += f", or {_megabytes(compressed_bytes(tree, FEW_BITS))} with --bits {FEW_BITS}"
    return f"A flat head takes {flat}. After `compress` the tree takes about {compressed}."


def _megabytes(count: float) -> str:
    return f"{count / 1e6:,.2f} MB"


def _aligned(rows: list[list[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = []
    for row in rows:
        cells = [
            cell.ljust(widths[column]) if column < TEXT_COLUMNS else cell.rjust(widths[column])
            for column, cell in enumerate(row)
        ]
        lines.append("  ".join(cells))
    return lines
