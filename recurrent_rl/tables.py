"""Tables in Markdown, CSV and LaTeX, in which a user's text stays text."""

import csv
import io
import math
import re

from tabulate import tabulate


def table(head: list[str], rows: list[list[str]], form: str = "markdown") -> str:
    if form == "csv":
        # A spreadsheet would take a label that begins like a formula for one.
        rows = [[re.sub(r"^(?=\s*[=+@-])", "'", label), *rest] for label, *rest in rows]
        csv.writer(text := io.StringIO(), lineterminator="\n").writerows([head, *rows])
        return text.getvalue().rstrip()
    if form == "latex":
        # tabulate leaves these: [ and * are options to the row before, -- is a dash, and so is | in the default font.
        latex = tabulate(rows, head, "latex_booktabs", disable_numparse=True)
        return re.sub(r"[\[*]|-(?=-)", r"{\g<0>}", latex).replace("|", r"\textbar{}")
    return "\n".join(f"| {' | '.join(row)} |" for row in [head, ["---"] * len(head), *rows])


def cell(text: str, form: str) -> str:
    """A user's text on one line. `table` takes Markdown as it is, so that is escaped here."""
    text = " ".join(text.splitlines())
    if form != "markdown":
        return text
    # An underscore between two letters is no emphasis.
    return re.sub(r"[|*`<\[\\$&~]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", text)


def number(x: float, form: str = "markdown") -> str:
    """Four digits for a reader, but all of those before the point. NaN is left blank."""
    if math.isnan(x):
        return ""
    if form == "csv":
        return f"{x:.10g}"
    return f"{x:.0f}" if abs(x) >= 1000 else f"{x:.4g}"
