"""Has Dynamo's dispatch notice a method that was patched, a hook that was added, or a setting that changed."""

import types
from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor, nn
from torch._dynamo import source
from torch._dynamo.guards import install_guard

from aicomp.frontend import private
from aicomp.frontend.capture.corrections.tracing import current_tracer


def guard_methods_and_hooks(settings: Callable[[], object]) -> None:
    """Called from a backend: has the frame compiled again if the settings, a hook or a method that it ran changes."""
    if (tracer := current_tracer()) is None:
        return
    output = tracer.output
    traced = {id(code) for code in output.traced_code}
    classes = {type(value) for value in output.side_effects.keepalive}
    methods = [(kind, name, _code(kind, name)) for kind in classes for name in set(_traced_names(kind, traced))]
    names = {str(node.target) for node in output.graph.find_nodes(op="call_method")}

    def observe() -> Any:
        return settings(), _global_hook_counts(), [*map(vars(Tensor).get, names)]

    def holds(_: Any) -> bool:
        return observe() == before and all(_code(kind, name) is code for kind, name, code in methods)

    def add(builder: Any, guard: Any) -> None:
        builder.guard_manager.root.add_lambda_guard(holds, ["a method, a global hook or a setting changed"], None)

    before = observe()
    install_guard(source.GlobalStateSource().make_guard(add))
    for guard in list(output.guards):
        if guard.create_fn_name() == "EMPTY_NN_MODULE_HOOKS_DICT":  # By default it checks nothing.
            install_guard(guard.originating_source.make_guard(lambda builder, it: builder.SEQUENCE_LENGTH(it)))


def _global_hook_counts() -> list[int]:
    return [len(getattr(nn.modules.module, f"_global{table}")) for table in private.HOOK_TABLES]


def _code(kind: type, name: str) -> Any:
    item = getattr(kind, name, None)
    return getattr(item.fget if type(item) is property else item, "__code__", None)


def _traced_names(kind: type, traced: set[int]) -> Iterator[str]:
    for base in kind.__mro__:
        for name, item in vars(base).items():
            if (
                isinstance(item, types.FunctionType | property | staticmethod | classmethod)
                and id(_code(base, name)) in traced
            ):
                yield name
