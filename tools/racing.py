"""Times engines in turn on one model, and checks each against eager PyTorch."""

import copy
import math
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from aicomp.differences import relative_error, tensors_in
from aicomp.timing import median_seconds
from aicomp.tools.engines import Engine, Inputs, Run, eager

TOLERANCE = 1e-4


def block_median_ms(run: Run, wait: Callable[[], object]) -> float:
    time.sleep(0.15)  # The previous engine's threads stop spinning.
    return 1e3 * median_seconds(lambda: (run(), wait()), 0.3)


def judge(model: Any, inputs: Inputs, tolerance: float = TOLERANCE) -> Callable[[object], str | None]:
    """Names the fault in a result: beyond the tolerance or, in reduced precision, over 3x eager's own error."""
    expected = own = tensors_in(eager(model, inputs)())
    if isinstance(model, nn.Module) and any(x.is_cuda or x.dtype in (torch.float16, torch.bfloat16) for x in own):
        expected = tensors_in(
            copy.deepcopy(model).double()(*(x.double() if x.is_floating_point() else x for x in inputs))
        )

    def error(results: Sequence[Tensor]) -> float:
        if len(results) != len(expected):
            return math.inf
        return max(map(relative_error, results, expected), default=0.0)

    def fault(result: object) -> str | None:
        return None if (found := error(tensors_in(result))) < limit else f"relative error {found:.1e}"

    limit = max(tolerance, 3 * error(own))
    return fault


def race(
    model: Any,
    inputs: Inputs,
    engines: Mapping[str, Engine],
    rounds: int = 3,
    other_inputs: Inputs | None = None,
    tolerance: float = TOLERANCE,
) -> dict[str, dict[str, Any]]:
    """For each engine, `ms` and `first_s`, or why it `failed`. After the timing, each must get `other_inputs` right."""
    wait = torch.cuda.synchronize if any(x.is_cuda for x in inputs) else lambda: None
    fault_in = judge(model, inputs, tolerance)
    row: dict[str, dict[str, Any]] = {}
    runs = {}
    for name, engine in engines.items():
        own_model = copy.deepcopy(model)
        try:
            start = time.perf_counter()
            run = engine(own_model, inputs)
            result = run()
            wait()
            row[name] = {"first_s": time.perf_counter() - start}
            fault = fault_in(result)
        except Exception as failure:
            fault = f"{type(failure).__name__}: {failure}"[:120].replace("\n", " ")
        if fault:
            row[name] = {"failed": fault}
        else:
            runs[name] = run
    timings = [{name: block_median_ms(run, wait) for name, run in runs.items()} for _ in range(rounds)]
    if other_inputs:
        for x, other in zip(inputs, other_inputs, strict=True):
            x.copy_(other)
        fault_in = judge(model, inputs, tolerance)
    for name, run in runs.items():
        row[name]["ms"] = statistics.median(timing[name] for timing in timings)
        if other_inputs and (fault := fault_in(run())):
            row[name] = {"failed": f"on new input, {fault}"}
    return row
