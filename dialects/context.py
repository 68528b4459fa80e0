"""MLIR contexts that know our dialects, and locations that lead back to the user's code."""

from collections.abc import Iterable
from pathlib import Path

from mlir import ir
from mlir.dialects import irdl
from mlir.dialects._ods_common import _cext

from aicomp.errors import CompileError

# The bindings look for a module with the dialect's name each time they meet an op, until they have found one.
_cext.globals.append_dialect_search_prefix("aicomp.dialects")


def new_context() -> ir.Context:
    context = ir.Context()
    context.enable_multithreading(False)  # A context that has used its threads hangs after a fork.
    with context:
        for name in ("graph.mlir", "stage.mlir"):
            irdl.load_dialects(ir.Module.parse(Path(__file__).with_name(name).read_text(encoding="utf-8")))
    return context


def source_location(operation: str, file: str | None = None, line: int = 0) -> ir.Location:
    """The location of a source operation, such as "aten.relu", on a line of the user's code."""
    return ir.Location.name(operation, ir.Location.file(file, line, 0) if file else None)


def merge_locations(locations: Iterable[ir.Location]) -> ir.Location:
    return ir.Location.fused(list(locations))


def origins(location: ir.Location) -> list[tuple[str, str]]:
    """The source operation and the "file:line" of each part of a location. Either may be empty."""
    if location.is_a_fused():
        return [origin for part in location.locations for origin in origins(part)]
    if location.is_a_name():
        return [(location.name_str, line) for _, line in origins(location.child_loc) or [("", "")]]
    return [("", f"{location.filename}:{location.start_line}")] if location.is_a_file() else []


class IRError(CompileError):
    """A fault in one operation. `reason` is the message without the location."""

    def __init__(self, op: ir.Operation, reason: str) -> None:
        self.location, self.reason = op.location, f"'{op.name}' op {reason}"
        places = [" at ".join(filter(None, origin)) for origin in origins(op.location)[:1]]
        super().__init__(": ".join([*places, self.reason]))


def parse_module(text: str) -> ir.Module:
    return ir.Module.parse(text, new_context())
