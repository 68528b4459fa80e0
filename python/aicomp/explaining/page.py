"""A report as one web page that loads nothing. All text reaches it as data, which its script shows as text."""

import base64
import dataclasses
import gzip
import json
import linecache
from pathlib import Path
from typing import Any

import jinja2
import torch

from aicomp.explaining.ceilings import memory_bandwidth, peak_flops
from aicomp.explaining.levels import Levels, levels_of
from aicomp.frontend.report import Report
from aicomp.target import CpuTarget, parse_target

_CONTEXT_LINES = 2


def page_for(report: Report) -> str:
    # The IR of a large model is tens of megabytes of much the same.
    data = gzip.compress(json.dumps(_data(report)).encode(), compresslevel=6, mtime=0)
    files = jinja2.Environment(loader=jinja2.FileSystemLoader(Path(__file__).with_name("web")), autoescape=True)
    return files.get_template("page.html.jinja").render(data=base64.b64encode(data).decode())


def _data(report: Report) -> dict[str, Any]:
    pairs = zip(report.kernels, report.seconds, strict=True)
    blank: dict[str, Any] = {"function": None, "ops": [], "inputs": []}
    kernels = [dataclasses.asdict(kernel) | blank | {"seconds": seconds} for kernel, seconds in pairs]
    data: dict[str, Any] = {"kernels": kernels, "ops": [], "allocations": [], "functions": []}
    first = base = 0
    for part in report.parts:
        levels = levels_of(part)
        # They differ if a user's pass has been added or removed since.
        if [launch.function for launch in levels.launches] == [kernel.name for kernel in part.program.kernels]:
            _add_levels(data, levels, first, base)
        first += len(part.program.kernels)
        base = max((item["offset"] + item["bytes"] for item in data["allocations"]), default=0)

    target = report.parts[0].target if report.parts else parse_target("cpu", torch.get_num_threads())
    roof = None
    if isinstance(target, CpuTarget) and any(report.seconds):
        roof = {"flops": peak_flops(target), "bandwidth": memory_bandwidth()}
    errors = report.quantisation
    layers = sorted(errors.layers, key=lambda layer: -layer.error) if errors else []
    return data | {
        "title": report.title,
        "target": f"{target.processor}, {target.threads} threads" if isinstance(target, CpuTarget) else target.name,
        "roof": roof,
        "callsTimed": report.calls_timed,
        "workspaceBytes": report.workspace_bytes,
        "sources": {source: _excerpt(source) for kernel in report.kernels for source in kernel.sources},
        "fallbacks": [dataclasses.asdict(fallback) for fallback in report.fallbacks],
        "quantisation": errors and [dataclasses.asdict(layer) | {"error": f"{layer.error:.2%}"} for layer in layers],
        "history": [dataclasses.asdict(compilation) for compilation in report.history],
    }


def _add_levels(data: dict[str, Any], levels: Levels, first: int, base: int) -> None:
    """A part counts from 0. In the page, its kernels start at `first` and its memory at `base`."""
    first_op, functions = len(data["ops"]), {name: len(data["functions"]) + n for n, name in enumerate(levels.texts)}
    data["functions"] += levels.texts.values()
    data["ops"] += [vars(op) | {"inputs": [first_op + number for number in op.inputs]} for op in levels.ops]
    for kernel, launch in zip(data["kernels"][first:], levels.launches, strict=False):
        kernel["function"] = functions.get(launch.function)
        kernel["ops"] = [first_op + number for number in launch.ops]
        kernel["inputs"] = [first + number for number in launch.inputs]
    data["allocations"] += [
        {"offset": base + item.offset, "bytes": item.bytes, "first": first + item.first, "last": first + item.last}
        for item in levels.allocations
    ]


def _excerpt(source: str) -> dict[int, str]:
    """The lines around "file:line", by number."""
    file, _, line = source.rpartition(":")
    numbers = range(int(line) - _CONTEXT_LINES, int(line) + _CONTEXT_LINES + 1)
    return {number: text.rstrip() for number in numbers if (text := linecache.getline(file, number))}
