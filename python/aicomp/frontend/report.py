"""What `aicomp.explain` tells."""

import html
import os
import re
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from aicomp.errors import UnsupportedError
from aicomp.files import replacing
from aicomp.frontend import private
from aicomp.runtime.program import Kernel

if TYPE_CHECKING:
    from aicomp.explaining.quantisation import QuantisationErrors
    from aicomp.frontend.launch import CompiledPart

PYTHON = "Python code"  # The operation of a graph break.
_FRAME = re.compile(r'File "(.*)", line (\d+)')
_CONTROL_CHARACTERS = re.compile(
    r"[\x00-\x09\x0b-\x1f\x7f-\x9f\ud800-\udfff]"
)  # In a name, they could steer a terminal.
_MOST_COSTLIEST = 8
_LIBRARIES = (private.FOLDER, f"{Path(__file__).parent}/")


class FallbackWarning(UserWarning):
    """A whole call or graph runs in PyTorch. Its results are right, but no faster."""


def user_line(stack_trace: str | None) -> str:
    """The innermost line of a formatted stack that is outside PyTorch, as "file:line"."""
    frames = _FRAME.findall(stack_trace or "")
    frames = [frame for frame in frames if not frame[0].startswith(_LIBRARIES)] or frames
    return ":".join(frames[-1]) if frames else "an unknown line"


@dataclass(frozen=True)
class Fallback:
    """Something that runs in PyTorch."""

    operation: str
    source: str
    reason: str

    def __str__(self) -> str:
        return f"{self.operation} at {self.source}: {self.reason}"


def refuse(fallback: Fallback) -> UnsupportedError:
    return UnsupportedError(f"cannot compile {fallback}. Without fallback=False it would run in PyTorch.")


@dataclass(frozen=True)
class Compilation:
    """One time that a graph was compiled, or loaded from the disk cache."""

    reason: str
    inputs: str
    seconds: float
    from_cache: bool = False

    def __str__(self) -> str:
        how = "loaded from the cache" if self.from_cache else "compiled"
        return f"{self.reason}: {how} in {self.seconds:.2f} s for ({self.inputs})"


@dataclass
class Report:
    """The code that the latest call ran, and every compilation so far."""

    kernels: list[Kernel] = field(default_factory=list)
    fallbacks: list[Fallback] = field(default_factory=list)
    workspace_bytes: int = 0
    schedule: dict[str, Any] = field(default_factory=dict)
    history: list[Compilation] = field(default_factory=list)
    seconds: list[float | None] = field(default_factory=list)  # For each kernel; None if it was not timed.
    calls_timed: int = 1
    parts: list["CompiledPart"] = field(default_factory=list, compare=False)  # The kernels are theirs, in order.
    title: str = "A model"
    model: Any = field(default=None, compare=False)  # For the names of its weights.

    @cached_property
    def quantisation(self) -> "QuantisationErrors | None":
        """The error that `weights=` and `activations=` caused. Measuring it compiles each graph once more."""
        if not any(part.sample for part in self.parts):
            return None
        from aicomp.explaining.quantisation import measure

        return measure(self.parts, self.model)

    def timed(self, ticks: Sequence[float | None] | None) -> "Report":
        """Sets `seconds` from readings of the processor's clock."""
        from aicomp.runtime.clock import seconds_per_tick

        self.seconds = [spent and spent * seconds_per_tick() for spent in ticks or [None] * len(self.kernels)]
        return self

    def to_html(self) -> str:
        """One page that needs no other file. It compiles the kernels again, for their IR, and measures the roofline."""
        from aicomp.explaining.page import page_for

        return page_for(self)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the page of `to_html`."""
        with replacing(Path(path)) as file:
            file.write(self.to_html().encode())

    def _repr_html_(self) -> str:
        """A frame keeps the page's script and styles apart from the notebook's."""
        style = "width: 100%; height: 760px; border: 0"
        return f'<iframe sandbox="allow-scripts" style="{style}" srcdoc="{html.escape(self.to_html())}"></iframe>'

    @property
    def compilations(self) -> int:
        """How many times code was compiled, or loaded from the disk cache."""
        return len(self.history)

    @classmethod
    def combined(cls, reports: Sequence["Report"]) -> "Report":
        kernels = [kernel for report in reports for kernel in report.kernels]
        fallbacks = [fallback for report in reports for fallback in report.fallbacks]
        # Tracing the whole call and tracing its frames both meet the first graph break.
        breaks = {item.source: item for item in fallbacks if item.operation == PYTHON}
        fallbacks = [*(item for item in fallbacks if item.operation != PYTHON), *breaks.values()]
        schedule = {key: choice for report in reports for key, choice in report.schedule.items()}
        seconds = [spent for report in reports for spent in report.seconds]
        parts = [part for report in reports for part in report.parts]
        return cls(
            kernels, fallbacks, sum(report.workspace_bytes for report in reports), schedule, [], seconds, 1, parts
        )

    def __str__(self) -> str:
        if not (self.history or self.fallbacks or self.kernels):
            return "Nothing is compiled yet: call the model first."
        counts = f"{_count(len(self.kernels), 'kernel')}, {_count(len(self.fallbacks), 'fallback')}"
        lines = [f"{counts}, {self.workspace_bytes:,} bytes of workspace"]
        if total := sum(filter(None, self.seconds)):
            method = f"as medians of {self.calls_timed} calls" if self.calls_timed > 1 else "in the latest call"
            lines.append(f"{_duration(total)} in kernels, {method}")
        sections = {
            "Kernels": [*_describe_once(self.kernels)],
            "Costliest": self._costliest(total) if total and len(self.kernels) > 1 else [],
            "In PyTorch": [str(fallback) for fallback in self.fallbacks],
            "Error from quantisation": self.quantisation.lines() if self.quantisation else [],
            "Schedule": [f"{key}: {choice}" for key, choice in self.schedule.items()],
            "Compilations": [str(compilation) for compilation in self.history],
        }
        for title, items in sections.items():
            if items:
                lines += ["", title, *(f"{number:4}  {item}" for number, item in enumerate(items, 1))]
        return _CONTROL_CHARACTERS.sub(lambda match: repr(match[0])[1:-1], "\n".join(lines))

    __repr__ = __str__

    def _costliest(self, total: float) -> list[str]:
        times: dict[tuple[str, str], list[float]] = {}
        for kernel, seconds in zip(self.kernels, self.seconds, strict=True):
            times.setdefault((kernel.name, ", ".join(kernel.operations)), []).append(seconds or 0)
        return [
            f"{sum(each) / total:4.0%} {len(each):4} x {_duration(sum(each) / len(each)):>8}  {name}: {operations}"
            for (name, operations), each in sorted(times.items(), key=lambda item: -sum(item[1]))[:_MOST_COSTLIEST]
        ]


def _duration(seconds: float) -> str:
    return f"{seconds * 1e6:.3g} us" if seconds < 0.9995e-3 else f"{seconds * 1e3:.4g} ms"


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'s' * (number != 1)}"


def _short(sources: Sequence[str]) -> str:
    """As in "model.py:12,15"."""
    lines: dict[str, list[str]] = {}
    for source in sources:
        file, _, line = source.rpartition(":")
        lines.setdefault(file, []).append(line)
    return " ".join(f"{Path(file).name}:{','.join(numbers)}" for file, numbers in lines.items())


def _describe_once(kernels: Sequence[Kernel]) -> Iterator[str]:
    """A model repeats its layers."""
    firsts: dict[Kernel, int] = {}
    for number, kernel in enumerate(kernels, 1):
        first = firsts.setdefault(kernel, number)
        yield _describe(kernel) if first == number else f"{kernel.name}, as in {first}"


def _describe(kernel: Kernel) -> str:
    details = [
        f"{', '.join(kernel.operations)} -> {kernel.results}",
        "; ".join(filter(None, [kernel.schedule, f"{kernel.flops:,} flops", f"{kernel.bytes:,} bytes"])),
        kernel.boundary and f"ends because {kernel.boundary}",
        kernel.sources and f"from {_short(kernel.sources)}",
    ]
    return f"{kernel.name}: " + "\n        ".join(detail for detail in details if isinstance(detail, str) and detail)


class Journal:
    """What has happened to one compiled model."""

    def __init__(self) -> None:
        self.latest: Sequence[Callable[[], Report]] = ()  # For each graph that the latest call ran.
        self.history: list[Compilation] = []
        self._notices: set[str] = set()

    def notify(self, fallback: Fallback) -> None:
        """Warns, once for each reason."""
        if fallback.reason not in self._notices:
            self._notices.add(fallback.reason)
            warnings.warn(
                f"aicomp runs {fallback.operation} in PyTorch: {fallback.reason}", FallbackWarning, stacklevel=2
            )

    def report(self) -> Report:
        report = Report.combined([describe() for describe in self.latest])
        report.history = list(self.history)
        return report
