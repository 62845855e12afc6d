"""The table that `plan` prints."""

from ..codes.planner import plan_radices
from ..heads.digit_sizes import DEFAULT_BITS, compressed_bytes
from ..heads.options import HeadOptions, plan_head


def plan_table(num_labels: int, hidden_size: int) -> str:
    choices = {
        "tree (the default)": HeadOptions(),
        "chained (the default for ordered labels)": HeadOptions(label_order="linear"),
        "independent": HeadOptions(kind="independent", label_order="linear"),
        "independent, 2 equal axes": HeadOptions(
            kind="independent", label_order="linear", radices=plan_radices(num_labels, 2, uniform=True)
        ),
    }
    flat_size, flat_work = (hidden_size + 1) * num_labels, hidden_size * num_labels
    rows = [
        ["head", "radices", "outputs", "parameters", "of flat", "multiplications", "of flat"],
        ["flat", str(num_labels), f"{num_labels:,}", f"{flat_size:,}", "100%", f"{flat_work:,}", "100%"],
    ]
    notes = [f"Outputs and multiplications are for one prediction at hidden size {hidden_size}."]
    for name, options in choices.items():
        try:
            plan = plan_head(hidden_size, num_labels, options)
        except ValueError as error:
            notes.append(f"No {name}: {error}.")
            continue
        outputs = plan.outputs_scored(plan.default_beam)
        size, work = plan.num_parameters, (hidden_size * plan.projected + outputs) * plan.width
        shares = [f"{100 * size / flat_size:.3g}%", f"{100 * work / flat_work:.3g}%"]
        rows.append(
            [name, " x ".join(map(str, plan.radices)), f"{outputs:,}", f"{size:,}", shares[0], f"{work:,}", shares[1]]
        )
        if plan.has_rows:
            default, small = (f"{compressed_bytes(plan, bits) / 1e6:,.2f} MB" for bits in (DEFAULT_BITS, 2))
            notes.append(
                f"A flat head takes {4 * flat_size / 1e6:,.2f} MB. After `compress` the tree takes about {default}"
                + f", or {small} with --bits 2" * plan.takes_digits
                + "."
            )
        if plan.has_rows and outputs == num_labels:
            notes.append("With so few labels a tree scores them all, and is no faster than a flat head.")
    notes.append("A chained or independent head's figures are for one path: a sample, or a training example.")
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = [
        "  ".join(
            cell.ljust(width) if index < 2 else cell.rjust(width)
            for index, (cell, width) in enumerate(zip(row, widths, strict=True))
        )
        for row in rows
    ]
    return "\n".join([*lines, "", *notes])
