"""Runs PyTorch's own operator samples through aicomp, and compares the results with eager.

    python test/operators/sweep.py --write        # every operator; rewrites the table in docs/operators.md
    python test/operators/sweep.py add cumsum --dtype int32 --dynamic
    python test/operators/sweep.py --gradients    # the differentiable ones, with their gradients

It fails if any operator is wrong or crashes, or if all are skipped. Each runs in a process of its own, so a crash is
only a result.
With --special it also reports the accidents of eager's that docs/operators.md lists, and LAPACK's crash on a NaN.
"""

import argparse
import contextlib
import importlib
import json
import logging
import multiprocessing
import os
import signal
import sys
import tempfile
import textwrap
import traceback
import warnings
from collections import Counter
from functools import partial
from multiprocessing.connection import wait
from pathlib import Path

import torch
from torch.testing._internal import common_methods_invocations
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map_only, tree_unflatten

import aicomp

PAGE = Path(__file__).resolve().parents[2] / "docs" / "operators.md"
MARK = "<!-- test/operators/sweep.py writes the rest of this page. -->"
HEADINGS = {
    "compiled": "Compiled",
    "partly": "Compiled for some arguments, or in part",
    "pytorch": "Run in PyTorch",
    "wrong": "Wrong",
    "crashed": "Crashed",
}
# What a warm call may ask of PyTorch without any arithmetic being done there.
BOOKKEEPING = {
    *("empty", "empty_strided", "empty_like", "new_empty", "set_", "resize_", "to", "contiguous", "detach", "alias"),
    *("view", "_unsafe_view", "reshape", "_reshape_alias", "as_strided", "select", "slice", "permute", "transpose"),
    *("t", "expand", "squeeze", "unsqueeze", "diagonal", "unfold", "_lazy_clone"),
}
# These give memory that nothing has written to.
UNDEFINED = {"empty", "empty_like", "empty_strided", "empty_permuted", "new_empty", "new_empty_strided"}
FAULTS = ("compiling failed", "compiled code met", "deriving its gradients failed")
# What autograd and `with_gradients` do around the compiled code.
AROUND_GRADIENTS = {"randn", "normal_", "zeros", "zeros_like", "zero_", "fill_", "clone", "copy_", "as_strided_"}
# PyTorch leaves open which of several equal elements these point to.
TIED = {"topk", "kthvalue"}
SECONDS_FOR_EACH = 600


def without_seed(op, *args, **kwargs):
    """Operators that may draw numbers come in a wrapper that fixes the seed, and so passes them off as repeatable."""
    return op(*args, **kwargs)


def copied(tensor):
    """With the same strides and offset, which `clone` would not keep."""
    if tensor.layout != torch.strided:
        return tensor.clone()
    return tensor.new_empty(0).set_(
        tensor.untyped_storage().clone(), tensor.storage_offset(), tensor.shape, tensor.stride()
    )


def with_elements_for_indices(op, x, k, dim=-1, *args, **options):
    values, indices = op(x, k, dim, *args, **options)
    return values, x.gather(dim, indices if indices.dim() == x.dim() else indices.unsqueeze(dim))


def as_one_call(op, samples):
    """A function that runs all the samples, so that they share a compilation, and its tensors."""
    leaves, structure = tree_flatten([(sample.input, tuple(sample.args), dict(sample.kwargs)) for sample in samples])
    places = [place for place, leaf in enumerate(leaves) if isinstance(leaf, torch.Tensor)]
    names = {f"leaf{place}": leaf for place, leaf in enumerate(leaves) if place not in places}

    class Name(str):
        __repr__ = str.__str__

    spelled = tree_unflatten([Name(f"leaf{place}") for place in range(len(leaves))], structure)
    calls = ", ".join(f"op({first!r}, *{others!r}, **{options!r})" for first, others, options in spelled)
    scope = {"op": partial(with_elements_for_indices, op.op) if op.name in TIED else op.op, "torch": torch, **names}
    function = eval(f"lambda {', '.join(f'leaf{place}' for place in places)}: [{calls}]", scope)
    return function, [leaves[place] for place in places]


def with_gradients(function, wanted):
    """It also gives the gradients of a fixed mix of the results."""

    def run(*tensors):
        leaves = [tensor.requires_grad_() for tensor, is_wanted in zip(tensors, wanted, strict=True) if is_wanted]
        with torch.enable_grad():
            results = function(*tensors)
        outputs = [leaf for leaf in tree_leaves(results) if isinstance(leaf, torch.Tensor) and leaf.requires_grad]
        generator = torch.Generator().manual_seed(0)
        mix = [torch.randn(output.shape, generator=generator).to(output.dtype) for output in outputs]
        return results, torch.autograd.grad(outputs, leaves, mix, materialize_grads=True)

    return run


def outcome_of(function, tensors, seed=0):
    torch.manual_seed(seed)
    arguments = tree_map_only(torch.Tensor, copied, tensors)
    return function(*arguments), arguments


def require_close(actual, expected, dtype):
    tolerance = {torch.float16: 1e-2, torch.bfloat16: 5e-2, torch.float64: 1e-7}
    for got, wanted in zip(tree_leaves(actual), tree_leaves(expected), strict=True):
        if isinstance(wanted, torch.Tensor) and (wanted.is_floating_point() or wanted.is_complex()):
            limit = max(tolerance.get(dtype, 1e-4), tolerance.get(wanted.dtype, 1e-4))
            torch.testing.assert_close(got, wanted, equal_nan=True, rtol=limit, atol=limit)
        elif isinstance(wanted, torch.Tensor | float):
            torch.testing.assert_close(got, wanted, equal_nan=True)
        else:
            assert got == wanted, f"{got} != {wanted}"


def is_more_exact(actual, expected, function, tensors, dtype):
    """Where eager's own rounding is what differs, ours must agree with its result in a wider type."""

    def cast(tree, old, new):
        return tree_map_only(torch.Tensor, lambda tensor: tensor.to(new) if tensor.dtype == old else tensor, tree)

    def is_close(got, wanted):
        with contextlib.suppress(AssertionError, ValueError):
            require_close(got, wanted, dtype)
            return True

    if dtype not in (torch.float16, torch.bfloat16, torch.float32):
        return False
    wider = torch.float64 if dtype == torch.float32 else torch.float32
    exact = cast(outcome_of(function, cast(tensors, dtype, wider)), wider, dtype)
    leaves = zip(*map(tree_leaves, (actual, expected, exact)), strict=True)
    return all(is_close(got, narrow) or is_close(got, wide) for got, narrow, wide in leaves)


def borrowed_arithmetic(function, tensors):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        function(*tensors)
    return {event.name[6:] for event in profile.events() if event.name.startswith("aten::")} - BOOKKEEPING


def chosen_samples(op, options, device):
    torch.manual_seed(0)
    samples = list(op.sample_inputs(device, options.dtype, requires_grad=options.gradients))
    count = min(options.samples, len(samples))
    chosen = [samples[(number * len(samples) // count + options.shift) % len(samples)] for number in range(count)]
    for number, sample in enumerate(chosen if options.special else ()):
        is_dense = isinstance(x := sample.input, torch.Tensor) and x.layout == torch.strided and x.is_contiguous()
        if is_dense and x.is_floating_point() and x.numel():
            x.detach().view(-1)[-(number // 3 % 2)] = (torch.inf, -torch.inf, torch.nan)[number % 3]
    return chosen


def judge(op, options, device="cpu"):
    """The operator's class, and a detail."""
    function, tensors = as_one_call(op, chosen_samples(op, options, device))
    wrap = partial(with_gradients, wanted=[tensor.requires_grad for tensor in tensors]) if options.gradients else None
    eager = wrap(function) if wrap else function
    tensors = [tensor.detach() for tensor in tensors]
    try:
        expected = outcome_of(eager, tensors)
        require_close(outcome_of(eager, tensors, seed=1), expected, options.dtype)
    except Exception:
        return "skipped", "eager fails, or does not repeat itself"
    compiled = aicomp.compile(function)
    fast = wrap(compiled) if wrap else compiled
    for _ in range(2):
        torch.manual_seed(0)
        arguments = [with_symbolic_sizes(copied(tensor)) if options.dynamic else copied(tensor) for tensor in tensors]
        actual = fast(*arguments), arguments
        try:
            require_close(actual, expected, options.dtype)
        except (AssertionError, ValueError) as error:
            if not is_more_exact(actual, expected, eager, tensors, options.dtype):
                return "wrong", " ".join(str(error).split())
    report = aicomp.explain(compiled)
    if faults := [item.reason for item in report.fallbacks if item.reason.startswith(FAULTS)]:
        return "crashed", faults[0]
    borrowed = borrowed_arithmetic(fast, arguments) - (AROUND_GRADIENTS if wrap else set())
    reasons = "; ".join(
        dict.fromkeys(f"{item.operation.partition('(')[0]}: {item.reason}" for item in report.fallbacks)
    )
    return ("partly" if report.kernels else "pytorch") if borrowed else "compiled", reasons or " ".join(
        sorted(borrowed)
    )


def with_symbolic_sizes(tensor):
    torch._dynamo.maybe_mark_dynamic(tensor, list(range(tensor.dim())))
    return tensor


def work(op, options, pipe):
    signal.alarm(SECONDS_FOR_EACH)
    torch.set_num_threads(1)  # It remakes a pool that the fork lost. Autograd's threads would race to, and abort.
    try:
        with torch.no_grad():
            pipe.send(judge(op, options))
    except Exception as error:
        if options.names:
            traceback.print_exc()
        pipe.send(("crashed", f"{type(error).__name__}: {error}"))


def sweep(ops, options):
    """Gives each operator's name, class and detail as it finishes."""
    context, running, waiting = multiprocessing.get_context("fork"), {}, list(reversed(ops))
    while waiting or running:
        while waiting and len(running) < options.jobs:
            op, (receiver, sender) = waiting.pop(), context.Pipe(duplex=False)
            process = context.Process(target=work, args=(op, options, sender))
            process.start()
            sender.close()
            running[receiver] = op, process
        for receiver in wait(list(running)):
            op, process = running.pop(receiver)
            try:
                result = receiver.recv()
            except EOFError:
                result = None
            process.join()
            yield op.full_name, *(result or ("crashed", f"the process ended with status {process.exitcode}"))


def write_page(results, options):
    counts = Counter(kind for kind, _ in results.values())
    total = len(results) - counts["skipped"]
    method = (
        f"Of the {total} repeatable float32 operators in `op_db` of PyTorch {torch.__version__.partition('+')[0]}, "
        f"each run on the CPU with up to {options.samples} of its samples:"
    )
    lines = [MARK, "", textwrap.fill(method, 120), "", "| Result | Operators |", "|---|---|"]
    lines += [f"| {heading} | {counts[kind]} |" for kind, heading in HEADINGS.items()]
    for kind, heading in HEADINGS.items():
        if names := sorted((name for name, (found, _) in results.items() if found == kind), key=str.lower):
            lines += ["", f"### {heading}", "", textwrap.fill(", ".join(f"`{name}`" for name in names), 120)]
    PAGE.write_text(PAGE.read_text(encoding="utf-8").partition(MARK)[0] + "\n".join(lines) + "\n", encoding="utf-8")


def parse_options():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("names", nargs="*", help="the operators to run (default: all)")
    add("--special", action="store_true", help="put an infinity or a NaN into each first argument")
    add("--dtype", type=lambda name: getattr(torch, name), default=torch.float32)
    add("--samples", type=int, default=8, help="how many of each operator's samples to run, evenly spread")
    add("--shift", type=int, default=0, help="choose other samples")
    add("--dynamic", action="store_true", help="compile for symbolic sizes")
    add("--gradients", action="store_true", help="compare gradients too")
    add("--jobs", type=int, default=os.cpu_count())
    add("--results", type=Path, help="a JSON file to resume from and add to; failures and named operators run again")
    add("--write", action="store_true", help=f"write the table in {PAGE.name}")
    options = parser.parse_args()
    if unknown := set(options.names).difference(op.full_name for op in op_db):
        parser.error(f"op_db has no {', '.join(sorted(unknown))}")
    return options


def main():
    options = parse_options()
    results = json.loads(options.results.read_text()) if options.results and options.results.exists() else {}
    settled = {name for name, (kind, _) in results.items() if kind not in ("wrong", "crashed")} | UNDEFINED
    ops = [op for op in op_db if (op.full_name in options.names if options.names else op.full_name not in settled)]
    ops = [op for op in ops if options.dtype in op.supported_dtypes("cpu")]
    ops = [op for op in ops if op.supports_autograd or not options.gradients]
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    os.environ["KINETO_LOG_LEVEL"] = "6"  # The profiler would announce each use.
    common_methods_invocations.wrapper_set_seed = without_seed
    torch.set_num_threads(1)  # OpenMP's threads do not survive a fork.
    with tempfile.TemporaryDirectory() as cache, torch.no_grad():
        os.environ["AICOMP_CACHE_DIR"] = cache
        borrowed_arithmetic(aicomp.compile(lambda x: x.sin().sum()), [torch.ones(3)])  # Loads all that a worker needs.
        if options.gradients:  # A process that has run autograd cannot fork.
            importlib.import_module("aicomp.frontend.backend")
        for name, kind, detail in sweep(ops, options):
            print(f"{kind:9} {name}  {detail}"[:400], flush=True)
            results[name] = kind, detail
            if options.results:
                options.results.write_text(json.dumps(results, indent=0))
    counts = Counter(kind for kind, _ in results.values())
    print(", ".join(f"{count} {kind}" for kind, count in counts.most_common()))
    if options.write:
        write_page(results, options)
    sys.exit(1 if counts["wrong"] or counts["crashed"] or counts["skipped"] == len(results) else 0)


if __name__ == "__main__":
    main()
