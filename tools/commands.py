"""What the `aicomp` command does with a model that it has to compile."""

import argparse
import itertools
import logging
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

import aicomp
from aicomp.frontend.examples import Example, describe_call
from aicomp.frontend.module import dispatcher_of
from aicomp.saving import save_calls
from aicomp.tools import engines, racing
from aicomp.tools.ports import Port, parse_sizes, size_names, with_inputs
from aicomp.tools.subjects import open_subject, tensor_for

TYPICAL_SIZE = 16  # What the cost model takes a run-time size to be, unless --size says.


class Session:
    def __init__(self, options: argparse.Namespace) -> None:
        if options.threads:
            torch.set_num_threads(options.threads)
        torch.set_grad_enabled(False)
        self.options, self.subject = options, open_subject(options.model)
        self.declared = with_inputs(self.subject.ports, options.input)
        self.sizes = parse_sizes(options.size, self.declared)
        self.ports = [port.sized(self.sizes) for port in self.declared]
        settings = {name: getattr(options, name) for name in options.settings}
        self.settings = {name: value for name, value in settings.items() if value is not None}

    def prepared(self) -> tuple[Any, tuple[Any, ...], dict[str, Any]]:
        """The compiled model, and its arguments."""
        fast = aicomp.compile(self.subject.model, **self.settings)
        return fast, *self.subject.arguments(self.ports, [*map(tensor_for, self.ports)])

    def race(self) -> dict[str, dict[str, Any]]:
        model = self.subject.of_tensors(self.ports)
        names = self.options.engines or ["aicomp", *engines.installed_peers(model)]
        if unknown := [name for name in names if name not in engines.ENGINES]:
            raise ValueError(f"there is no engine {unknown[0]!r}: use {', '.join(engines.ENGINES)}")
        known: dict[str, Callable[..., Any]] = engines.ENGINES | {"aicomp": partial(engines.compiled, **self.settings)}
        logging.getLogger("torch.onnx").setLevel(logging.ERROR)
        with warnings.catch_warnings(action="ignore"):  # The peers' exporters have much to say.
            warnings.simplefilter("default", aicomp.FallbackWarning)
            inputs, chosen = tuple(map(tensor_for, self.ports)), {name: known[name] for name in names}
            return racing.race(model, inputs, chosen, tolerance=self.options.tolerance)

    def build(self) -> None:
        fast, args, kwargs = self.prepared()
        dispatcher = dispatcher_of(fast)
        assert dispatcher
        tuned = {}
        if self.options.tune:
            fast(*args, **kwargs)
            tuned = aicomp.explain(fast).schedule
        shapes = [port.shape for port in sorted(self.declared, key=lambda port: port.is_keyword)]
        save_calls(dispatcher.model, self._examples(), dispatcher.options, self.options.output, tuned, shapes)

    def _examples(self) -> list[Example]:
        """A call of the sizes that were asked for, and calls that between them cover all others."""
        examples = [self._example(self.ports, {})] if self.sizes or self.options.fixed or self.options.tune else []
        names = [] if self.options.fixed else size_names(self.declared)
        present = {
            name: size
            for declared, port in zip(self.declared, self.ports, strict=True)
            for name, size in zip(declared.shape, port.shape, strict=True)
            if isinstance(size, int) and size > 1
        }
        # PyTorch traces a size of 1 in a way of its own, so each needs other code.
        for values in itertools.product(*[(present.get(name, TYPICAL_SIZE), 1) for name in names]):
            sizes = dict(zip(names, values, strict=True))
            ports = [port.sized(sizes) for port in self.declared] if names else self.ports
            examples.append(self._example(ports, {name: size for name, size in sizes.items() if size > 1}))
        return examples

    def _example(self, ports: list[Port], varying: dict[str, int]) -> Example:
        tensors = [torch.empty(port.shape, dtype=getattr(torch, port.dtype)) for port in ports]  # type: ignore[arg-type]
        for tensor, declared in zip(tensors, self.declared, strict=True):
            if axes := [axis for axis, size in enumerate(declared.shape) if size in varying]:
                torch._dynamo.maybe_mark_dynamic(tensor, axes)
        return describe_call(*self.subject.arguments(ports, tensors))
