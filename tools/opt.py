"""`aicomp-opt`: reads MLIR, runs passes on it and prints it, as `mlir-opt` does."""

import argparse
import io
import multiprocessing
import re
import signal
import sys
import time
import traceback
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from mlir import ir

from aicomp import pipeline
from aicomp.dialects.context import IRError, new_context
from aicomp.dialects.function import verify_graph
from aicomp.dialects.types import get_attribute
from aicomp.errors import CompileError
from aicomp.optimisations import check_names
from aicomp.passes import registry
from aicomp.passes.registry import Pass
from aicomp.target import parse_target
from aicomp.tools import pass_flags
from aicomp.tools.diagnostics import Diagnostic, from_mlir, located, unmet_expectations

SEPARATOR = "// -----"


def _parser(passes: dict[str, Pass], pipelines: dict[str, list[Pass]]) -> argparse.ArgumentParser:
    listed = [f"  --{name:<26} {passes[name].summary}" for name in sorted(passes)]
    whole = [f"  --{name:<26} {len(steps)} passes" for name, steps in pipelines.items()]
    others = "MLIR's own passes are flags too, as in --canonicalize or --affine-loop-tile=tile-size=8."
    parser = argparse.ArgumentParser(
        prog="aicomp-opt",
        usage="%(prog)s [options] [--PASS ...] [file]",
        description="Reads MLIR, runs passes on it in the order given, and prints it.",
        epilog="\n".join(["passes:", *listed, "", "pipelines:", *whole, "", others]),
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("file", nargs="?", default="-", help="the input, or - for standard input (the default)")
    add("-o", dest="output", default="-", metavar="FILE", help="the output, or - for standard output (the default)")
    add("--pass-pipeline", metavar="TEXT", help="passes, as in 'builtin.module(graph-cse,func.func(cse))'")
    add("--target", help="cpu, cpu:<LLVM processor>, cuda or cuda:<chip> (default: the module's, or cpu)")
    add("--threads", type=int, help="the number of threads to plan for")
    add("--disable", action="append", default=[], metavar="NAMES", help="optimisations to leave out, with commas")
    add("--split-input-file", action="store_true", help=f"treat the parts between '{SEPARATOR}' lines separately")
    add("--verify-diagnostics", action="store_true", help="check the diagnostics against expected-error comments")
    add("--mlir-print-ir-after-all", "--print-after-all", action="store_true", help="print the IR after each pass")
    add("--mlir-print-debuginfo", action="store_true", help="print locations")
    add("--mlir-print-op-generic", action="store_true", help="print all ops in the generic form")
    add("--mlir-print-local-scope", action="store_true", help="print maps and locations in place, with no aliases")
    add("--mlir-timing", "--timing", action="store_true", help="report the time that each pass takes")
    add("--allow-unregistered-dialect", action="store_true", help="accept ops of unknown dialects")
    add("--traceback", action="store_true", help="show where in Python a pass failed")
    return parser


class _Session:
    """One run of the command."""

    def __init__(self, options: argparse.Namespace, passes: Sequence[Pass]) -> None:
        self.options, self.passes = options, passes
        self.seconds: dict[str, float] = defaultdict(float)

    def run(self, text: str, name: str) -> tuple[str, bool]:
        """The output, and whether all went well."""
        parts = re.split(rf"^{SEPARATOR}[ \t]*$", text, flags=re.MULTILINE) if self.options.split_input_file else [text]
        outputs, succeeded, lines_before = [], True, 0
        for part in parts:
            source = "\n" * lines_before + part  # So that lines keep their numbers.
            output, diagnostics = self._process(source, lines_before + 1)
            if self.options.verify_diagnostics:
                diagnostics = unmet_expectations(source, diagnostics)
            for diagnostic in diagnostics:
                print(diagnostic.render(name, text.split("\n")), file=sys.stderr)
            succeeded &= all(diagnostic.severity != "error" for diagnostic in diagnostics)
            outputs.append(output)
            lines_before += part.count("\n")
        if self.options.mlir_timing:
            for step, seconds in (*self.seconds.items(), ("total", sum(self.seconds.values()))):
                print(f"{seconds * 1e3:10.1f} ms  {step}", file=sys.stderr)
        return f"{SEPARATOR}\n".join(outputs), succeeded

    def _process(self, source: str, first_line: int) -> tuple[str, list[Diagnostic]]:
        diagnostics: list[Diagnostic] = []

        def record(diagnostic: Any) -> bool:
            diagnostics.extend(from_mlir(diagnostic, first_line))
            return True

        step = "reading the module"
        with new_context() as context, ir.Location.unknown(), context.attach_diagnostic_handler(record):
            context.allow_unregistered_dialects = self.options.allow_unregistered_dialect
            try:
                module = ir.Module.parse(source)
                verify_graph(module.operation)
                self._configure(module.operation)
                for each in self.passes:
                    step = each.name
                    if registry.is_enabled(module.operation, step):
                        self._apply(each, module.operation)
                return self._print(module.operation), diagnostics
            except ir.MLIRError as error:
                for diagnostic in error.error_diagnostics:
                    record(diagnostic)
                if not error.error_diagnostics:
                    diagnostics.append(Diagnostic("error", f"{step} failed: {error.message}", first_line))
            except IRError as error:
                diagnostics.append(located("error", error.reason, error.location, first_line))
            except Exception as error:
                if self.options.traceback:
                    traceback.print_exc()
                cause = str(error) if isinstance(error, CompileError) else f"{type(error).__name__}: {error}"
                diagnostics.append(Diagnostic("error", f"{step} failed: {cause}", first_line))
        return "", diagnostics

    def _configure(self, module: ir.Operation) -> None:
        options = self.options
        if options.target or options.threads or options.disable:
            threads = options.threads or (None if options.target else get_attribute(module, "threads"))
            target = parse_target(options.target or get_attribute(module, "target", "cpu"), threads)
            registry.configure(module, target, frozenset(options.disable))

    def _apply(self, each: Pass, module: ir.Operation) -> None:
        start = time.perf_counter()
        each(module)
        self.seconds[each.name] += time.perf_counter() - start
        if self.options.mlir_print_ir_after_all:
            print(f"// -----// IR Dump After {each.name} //----- //\n{self._print(module)}", file=sys.stderr)
        module.verify()

    def _print(self, module: ir.Operation) -> str:
        text = module.get_asm(
            enable_debug_info=self.options.mlir_print_debuginfo,
            print_generic_op_form=self.options.mlir_print_op_generic,
            use_local_scope=self.options.mlir_print_local_scope,
        )
        return str(text).rstrip("\n") + "\n"


def _parse_arguments(arguments: Sequence[str]) -> tuple[argparse.Namespace, list[Pass]]:
    passes, pipelines = registry.all_passes(), pipeline.PIPELINES | pipeline.named_pipelines("cuda")
    parser = _parser(passes, pipelines)
    # Passes keep their order, which argparse would lose. As in mlir-opt, one dash is as good as two.
    own = set(re.findall(r"(?<= )--?[\w-]+", parser.format_help().partition("\npasses:")[0])) - {"--pass-pipeline"}
    flags, others, words = [], [], iter(arguments)
    for word in words:
        word = "-" + word if re.match(r"-[a-z][a-z]", word) else word
        if not word.startswith("--") or word.partition("=")[0] in own:
            others.append(word)
        else:
            flags.append(f"{word}={next(words, '')}" if word == "--pass-pipeline" else word)
    options = parser.parse_args(others)
    options.disable = [name for names in options.disable for name in names.split(",")]
    check_names(options.disable)
    if options.threads is not None and options.threads < 1:
        raise CompileError("--threads needs a number of at least 1")
    if options.target:
        parse_target(options.target)
    ours = {name: [each] for name, each in passes.items()} | pipelines
    return options, [each for flag in flags for each in pass_flags.from_flag(flag, ours)]


def _read(file: str) -> str:
    data = sys.stdin.buffer.read() if file == "-" else Path(file).read_bytes()
    try:
        return io.TextIOWrapper(io.BytesIO(data), encoding="utf-8-sig").read()
    except UnicodeDecodeError as error:
        raise CompileError(f"{file} is not UTF-8 text: {error}") from None


def _work(options: argparse.Namespace, passes: Sequence[Pass], text: str, name: str) -> None:
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    output, succeeded = _Session(options, passes).run(text, name)
    try:
        if options.output == "-":
            sys.stdout.write(output)
        elif succeeded:  # A failure leaves the file alone: it may be the input.
            Path(options.output).write_text(output, encoding="utf-8")
    except OSError as error:
        sys.exit(f"aicomp-opt: error: {error}")
    sys.exit(0 if succeeded else 1)


def main(arguments: Sequence[str] | None = None) -> int:
    try:
        options, passes = _parse_arguments(sys.argv[1:] if arguments is None else arguments)
        text, name = _read(options.file), "<stdin>" if options.file == "-" else options.file
        # MLIR aborts on some IR that verifies, so the passes run in a process of their own.
        worker = multiprocessing.get_context("fork").Process(target=_work, args=(options, passes, text, name))
        worker.start()
        worker.join()
    except (CompileError, OSError) as error:
        print(f"aicomp-opt: error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    status = worker.exitcode or 0
    if status < 0 and -status != signal.SIGPIPE:
        cause = f"MLIR stopped with {signal.Signals(-status).name}; is the input at the level that the passes expect?"
        print(f"{name}:1:1: error: {cause}", file=sys.stderr)
    return int(status != 0)


if __name__ == "__main__":
    sys.exit(main())
