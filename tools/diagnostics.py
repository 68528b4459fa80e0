"""Messages about a place in an MLIR file, and the `expected-error` comments that tests match them with."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from mlir import ir

_EXPECTATION = re.compile(r"expected-(error|warning|remark|note)(-re)? *(?:@([+-]\d+|above|below))? *\{\{(.*)\}\}")
_INPUT = "-"  # MLIR's name for text that it was handed.


@dataclass(frozen=True)
class Diagnostic:
    severity: str
    message: str
    line: int = 1
    column: int = 1
    file: str = _INPUT  # Another one, if the op has the location of the Python code that it came from.

    def render(self, name: str, lines: Sequence[str]) -> str:
        head = (
            f"{name if self.file == _INPUT else self.file}:{self.line}:{self.column}: {self.severity}: {self.message}"
        )
        if self.file != _INPUT or not 0 < self.line <= len(lines):
            return head
        return f"{head}\n{lines[self.line - 1]}\n{'^':>{max(self.column, 1)}}"


def located(severity: str, message: str, location: ir.Location, default_line: int) -> Diagnostic:
    while not location.is_a_file():
        if location.is_a_fused() and location.locations:
            location = location.locations[0]
        elif location.is_a_name():
            location = location.child_loc
        elif location.is_a_callsite():
            location = location.callee
        else:
            return Diagnostic(severity, message, default_line)
    return Diagnostic(severity, message, location.start_line or default_line, location.start_col, location.filename)


def from_mlir(diagnostic: Any, default_line: int) -> Iterator[Diagnostic]:
    """One of MLIR's diagnostics and its notes, but for the note that only repeats the op."""
    if not diagnostic.message.startswith("see current operation"):
        severity = str(diagnostic.severity).rpartition(".")[2].lower()
        yield located(severity, diagnostic.message, diagnostic.location, default_line)
    for note in diagnostic.notes:
        yield from from_mlir(note, default_line)


def unmet_expectations(text: str, diagnostics: Sequence[Diagnostic]) -> list[Diagnostic]:
    """An error for each comment that nothing matched, and for each diagnostic that no comment expected."""
    lines = text.split("\n")
    matches = {number: match for number, line in enumerate(lines, 1) if (match := _EXPECTATION.search(line))}
    unexpected, errors = list(diagnostics), []
    for number, match in matches.items():
        severity, is_pattern, place, wanted = match.groups()
        line = number
        while place in ("above", "below") and line in matches:
            line += 1 if place == "below" else -1
        line += int(place) if place and place not in ("above", "below") else 0
        pieces = re.split(r"\{\{(.*?)\}\}", wanted) if is_pattern else [wanted]
        pattern = "".join(piece if position % 2 else re.escape(piece) for position, piece in enumerate(pieces))
        met = [d for d in unexpected if (d.severity, d.line) == (severity, line) and re.search(pattern, d.message)]
        if met:
            unexpected.remove(met[0])
        else:
            errors.append(
                Diagnostic("error", f'expected {severity} "{wanted}" was not produced', number, match.start() + 1)
            )
    return errors + [
        Diagnostic("error", f"unexpected {d.severity}: {d.message}", d.line, d.column, d.file) for d in unexpected
    ]
