"""The IR of a call, without running it."""

import json
from typing import Any

import torch

from aicomp import pipeline
from aicomp.errors import UnsupportedError
from aicomp.frontend.capture import control, dynamo, masks, precision, whole
from aicomp.frontend.capture.partition import Part, partition
from aicomp.frontend.capture.planner import fallback_for, import_part
from aicomp.frontend.capture.recorder import BOOKKEEPING, UntraceableError
from aicomp.frontend.capture.retrace import Traced, retrace
from aicomp.frontend.capture.write_backs import write_backs
from aicomp.frontend.options import Options
from aicomp.frontend.variant import NotWholeError
from aicomp.target import parse_target

SEPARATOR = "\n// -----\n"  # As `aicomp-opt --split-input-file` expects.


def lower_call(model: Any, args: tuple[Any, ...], options: Options, stage: str) -> str:
    """The module of each compiled part in turn, with a comment wherever PyTorch runs between them."""
    name = options.target or "cpu"
    target = parse_target(name, torch.get_num_threads() if name.startswith("cpu") else None)

    disable, schedule = frozenset(options.disabled_on(target)), json.loads(options.schedule or "null")

    def sections(traced: Traced, weights: set[Any]) -> list[str]:
        texts, notes = [], ""
        for number, step in enumerate(steps := partition(traced.graph)):
            if isinstance(step, Part):
                module, _ = import_part(step, weights, write_backs(step, steps[number + 1 :]))
                precision.annotate(module, options, step, dict(zip(traced.inputs, captured.examples, strict=False)))
                texts.append(notes + pipeline.lower_module(module, target, stage, disable, schedule))
                notes = ""
                continue
            if step.meta.get("host", BOOKKEEPING) != BOOKKEEPING:
                notes += f"// In PyTorch: {' '.join(str(fallback_for(step, step.meta['host'])).split())}\n"
            arguments: Any = step.args
            texts += [text for branch in arguments if isinstance(branch, Traced) for text in sections(branch, set())]
        return [*texts[:-1], "".join(texts[-1:]) + notes]

    with torch.no_grad(), dynamo.tracing_settings():
        try:
            captured = whole.capture((model, args, {}))
            if captured.graph is None:
                raise UntraceableError("it computes no tensor")
            traced = retrace(captured.graph)
        except (NotWholeError, UntraceableError) as error:
            raise UnsupportedError(f"cannot lower the call as one graph: {error}") from error
        if not name.startswith("cpu"):
            control.keep_on_host(traced.graph)
        masks.return_masked_weights_apart(traced, list(captured.weights))
        weights = {traced.inputs[position] for position in captured.weights if position not in traced.written}
        return SEPARATOR.join(sections(traced, weights))
