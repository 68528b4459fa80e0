"""The `aicomp` command. A saved model is run without importing PyTorch."""

import argparse
import json
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

import aicomp
from aicomp.files import replacing
from aicomp.runtime.saved_file import is_saved_model
from aicomp.timing import median_seconds
from aicomp.tools.ports import Port, parse_sizes, size_names, with_inputs

_COMMANDS = {
    "bench": "time a model beside eager PyTorch and the peers that are installed",
    "explain": "show a model's kernels and their times, in the terminal or as a web page",
    "build": "write a saved model, or an object file with a C header",
    "run": "run a model once, and print or save its results",
}


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="aicomp", description="Compiles, measures and runs models.")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, summary in _COMMANDS.items():
        command = commands.add_parser(name, help=summary, description=f"{summary[0].upper()}{summary[1:]}.")
        add = command.add_argument
        add("model", help="an ONNX or .pt2 file, a saved model, or module:factory")
        inputs = "an .npy or .npz file, or a type such as 'float32[batch,3]' for made-up data; once for each input"
        add("-i", "--input", action="append", default=[], metavar="[NAME=]VALUE", help=inputs)
        add("--size", action="append", default=[], metavar="NAME=N", help="the value of a named size (default: 1)")
        add("--threads", type=_positive, help="default: one for each core")
        add("--library", action="append", default=[], metavar="FILE", help="one with a saved model's own kernels")
        add("--traceback", action="store_true", help="show where in Python an error arose")
        if name == "bench":
            add("--engines", type=_names, help="with commas, such as aicomp,eager (default: all that are installed)")
            add("--tolerance", type=float, default=1e-4, help="the relative error from eager that fails an engine")
            add("--json", action="store_true", help="print the measurements as JSON")
        elif name == "explain":
            add("-o", "--output", type=Path, metavar="PAGE.html", help="write a web page")
        elif name == "build":
            add("-o", "--output", type=Path, required=True, help="MODEL.aicomp, or MODEL.o for C (with MODEL.h)")
            add("--fixed", action="store_true", help="write code for the given sizes only, not for any")
        else:
            add("-o", "--output", type=Path, help="an .npy file for one result, or an .npz file for any number")
        add = command.add_argument_group("options of aicomp.compile").add_argument
        settings = [
            add("--target", help="a processor, such as cpu:x86-64-v3 or cpu:neoverse-n1 (default: this one)"),
            add("--weights", metavar="FORMAT", help="store weights in fewer bits, such as int8"),
            add("--group-size", type=_positive, metavar="N", help="how many of those weights share a scale"),
            add("--activations", metavar="FORMAT", help="int8 rounds the inputs of products too"),
            add("--winograd", action=argparse.BooleanOptionalAction, help="faster, less accurate convolutions"),
            add("--disable", type=_names, metavar="NAMES", help="optimisations to leave out, with commas"),
            add("--tune", type=float, metavar="SECONDS", help="search for a faster schedule"),
            add("--schedule", type=Path, metavar="FILE", help="a tuned schedule, as JSON"),
            add("--no-fallback", dest="fallback", action="store_false", default=None, help="run nothing in PyTorch"),
        ]
        command.set_defaults(settings=[setting.dest for setting in settings])
    return parser


def _names(text: str) -> list[str]:
    return [name.strip() for name in text.split(",") if name.strip()]


def _positive(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"must be a whole number of at least 1, not {text!r}")
    return int(text)


class _SavedSession:
    """Like `commands.Session`, for a model that is compiled already."""

    def __init__(self, options: argparse.Namespace) -> None:
        if options.command == "build" or any(getattr(options, name) is not None for name in options.settings):
            raise ValueError(f"{options.model} is compiled already: start from its source to compile it in another way")
        start = time.perf_counter()
        self._model = aicomp.load(options.model, threads=options.threads, libraries=options.library)
        self._load_seconds, signatures = time.perf_counter() - start, self._model.signatures
        first, widest = signatures[0], signatures[-1]  # The last takes the most sizes.
        self._constants = {name: argument["value"] for name, argument in widest.items() if "value" in argument}
        declared = []
        sizes: dict[Any, int] = {}
        for name, argument in widest.items():
            if "shape" in argument:
                declared.append(port := Port(name, argument["dtype"], _named_shape(name, argument)))
                pairs = zip(port.shape, first.get(name, {}).get("shape", ()), strict=False)
                sizes |= dict.fromkeys(size_names([port]), 2) | {size: n for size, n in pairs if type(n) is int}
        declared = with_inputs(declared, options.input)
        self.ports = [port.sized(sizes | parse_sizes(options.size, declared)) for port in declared]

    def prepared(self) -> tuple[Any, tuple[Any, ...], dict[str, Any]]:
        return self._model, (), {port.name: port.value() for port in self.ports} | self._constants

    def race(self) -> dict[str, dict[str, Any]]:
        """The file has no model for a peer to run."""
        model, _, kwargs = self.prepared()
        start = time.perf_counter()
        model(**kwargs)
        first = self._load_seconds + time.perf_counter() - start
        return {"aicomp": {"first_s": first, "ms": 1e3 * median_seconds(lambda: model(**kwargs))}}


def _named_shape(name: str, argument: Mapping[str, Any]) -> tuple[int | str, ...]:
    names = argument.get("names", {})
    return tuple(
        size if isinstance(size, int) else names.get(str(axis), size if isinstance(size, str) else f"{name}_{axis}")
        for axis, size in enumerate(argument["shape"])
    )


def _print_race(row: Mapping[str, Mapping[str, Any]]) -> None:
    print(f"{'':18}{'ms a call':>12}{'to first result':>18}{'aicomp is':>16}")
    for name, cell in row.items():
        if "failed" in cell:
            print(f"{name:18}failed: {cell['failed']}")
            continue
        ratio = cell["ms"] / row.get("aicomp", {}).get("ms", np.nan)
        verdict = f"{ratio:.2f}x as fast" if name != "aicomp" and not np.isnan(ratio) else ""
        print(f"{name:18}{cell['ms']:12.4g}{cell['first_s']:16.2f} s{verdict:>16}".rstrip())


def _arrays(result: Any, name: str) -> Iterator[tuple[str, np.ndarray]]:
    if isinstance(result, Mapping | tuple | list):
        for key, item in result.items() if isinstance(result, Mapping) else enumerate(result):
            yield from _arrays(item, key if name == "output" and isinstance(key, str) else f"{name}.{key}")
    elif hasattr(result, "shape") or isinstance(result, int | float):
        is_bfloat = str(getattr(result, "dtype", "")) == "torch.bfloat16"  # NumPy has no such type.
        yield name, np.asarray(result.float() if is_bfloat else result)  # type: ignore[union-attr]


def _run(model: Any, args: Sequence[Any], kwargs: Mapping[str, Any], output: Path | None) -> None:
    result = model(*args, **kwargs)
    if names := getattr(model, "output_names", None):
        result = dict(zip(names, [result] if len(names) == 1 else result, strict=True))
    arrays = dict(_arrays(result, "output"))
    if output and output.suffix.lower() == ".npy" and len(arrays) != 1:
        raise ValueError(f"an .npy file holds one array, and the model gives {', '.join(arrays)}: name an .npz file")
    for name, array in arrays.items():
        print(f"{name}: {Port.holding(name, array)}", *([] if output else [array]), sep="\n")
    if output:
        with replacing(output) as file:
            if output.suffix.lower() == ".npy":
                np.save(file, next(iter(arrays.values())))
            else:
                np.savez(file, **arrays)  # type: ignore[arg-type]


def _perform(options: argparse.Namespace) -> int:
    if options.command == "run" and options.output and options.output.suffix.lower() not in (".npy", ".npz"):
        raise ValueError(f"the output must be an .npy or .npz file, not {options.output}")
    session: Any
    if is_saved_model(options.model):
        session = _SavedSession(options)
    else:
        from aicomp.tools.commands import Session

        session = Session(options)
    if options.command == "build":
        session.build()
        written = [options.output, *[options.output.with_suffix(".h")] * (options.output.suffix.lower() == ".o")]
        print("Wrote", " and ".join(f"{path} ({path.stat().st_size:,} bytes)" for path in written))
        return 0
    for port in session.ports:
        print(f"{port.name}: {port}{' (made up)' * (port.data is None)}", file=sys.stderr)
    if options.command == "bench":
        row = session.race()
        print(json.dumps(row, indent=1)) if options.json else _print_race(row)
        return int("failed" in row.get("aicomp", {}))
    model, args, kwargs = session.prepared()
    if options.command == "run":
        _run(model, args, kwargs, options.output)
    elif options.output:
        aicomp.explain(model, *args, **kwargs).save(options.output)
        print("Wrote", options.output)
    else:
        print(aicomp.explain(model, *args, **kwargs))
    return 0


def main(arguments: Sequence[str] | None = None) -> int:
    options = _parser().parse_args(arguments)
    try:
        return _perform(options)
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # As under `head`.
        sys.stdout = None
        return 141
    except Exception as error:
        if options.traceback:
            raise
        is_plain = isinstance(error, ValueError | OSError | aicomp.CompileError | aicomp.LoadError)
        message = str(error) if is_plain else f"{type(error).__name__}: {error} (--traceback shows where)"
        print(f"aicomp: error: {message}", *getattr(error, "__notes__", ()), sep="\n", file=sys.stderr)
        return 1
