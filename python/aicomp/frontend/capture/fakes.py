"""The private parts of PyTorch that running a graph on fake tensors needs."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import cache, partial
from typing import Any, cast

import sympy
import torch
from torch._decomp.decompositions import upsample_compute_output_size
from torch._dispatch.python import enable_python_dispatcher, no_python_dispatcher
from torch._export.utils import _collect_all_valid_cia_ops_for_aten_namespace as _composite_operators
from torch._prims_common import is_non_overlapping_and_dense_or_false
from torch._subclasses.fake_tensor import FakeTensor
from torch.fx.experimental.proxy_tensor import get_proxy_mode
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols, statically_known_true, sym_eq
from torch.utils._python_dispatch import (
    TorchDispatchMode,
    _disable_current_modes,
    _get_current_dispatch_mode,
    _pop_mode_temporarily,
)
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils._sympy.printers import PythonPrinter

from aicomp.importer.losses import MARGINS

__all__ = ["FakeTensor", "TorchDispatchMode", "tree_leaves", "tree_map_only"]

aten = torch.ops.aten
_EARLY_KEYS = (torch._C.DispatchKey.Autograd, torch._C.DispatchKey.CompositeImplicitAutograd)
SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
data_of = cast(Any, torch._C._autograd)._get_data_attr  # `Tensor.data`, in Dynamo's graphs.
unrecorded = _pop_mode_temporarily
is_dense = is_non_overlapping_and_dense_or_false


@contextmanager
def running_in(mode: Any) -> Iterator[None]:
    """Operators run on the fake tensors of this mode, and gradient mode is restored afterwards."""
    was_caching, was_strict = torch.is_autocast_cache_enabled(), mode.allow_non_fake_inputs
    # A cast that autocast remembered would be a tensor that no recorded operator made.
    torch.set_autocast_cache_enabled(False)
    mode.allow_non_fake_inputs = True
    try:
        with torch.set_grad_enabled(torch.is_grad_enabled()), enable_python_dispatcher(), eager_definitions(), mode:
            yield
    finally:
        torch.set_autocast_cache_enabled(was_caching)
        mode.allow_non_fake_inputs = was_strict


@contextmanager
def eager_definitions() -> Iterator[None]:
    """Symbolic sizes need PyTorch's Python dispatcher, but some of its definitions differ from eager's: dropout in
    eval mode copies its input, resizing picks other pixels, and margin losses count other margins. Those are set
    aside."""

    def definition(operator: Any, _: Any) -> Any:
        is_resize = operator._overloadname == "vec"
        return partial(_resize, operator.overloadpacket.default) if is_resize else MARGINS.get(operator)

    with redefining([*_redefined(), *MARGINS], definition):
        yield


@contextmanager
def redefining(operators: Iterable[Any], definition: Callable[[Any, Any], Any]) -> Iterator[None]:
    """For the Python dispatcher. `definition(operator, old one)` gives the new one, or None for eager's own."""
    replaced = {operator: dict(operator.py_kernels) for operator in operators}
    knew_composites = _composite_operators.cache_info().currsize
    try:
        for operator in replaced:
            for key in _EARLY_KEYS:
                if new := definition(operator, operator.py_kernels.pop(key, None)):
                    operator.py_kernels[key] = new
            operator._dispatch_cache.clear()
        yield
    finally:
        for operator, kernels in replaced.items():
            operator.py_kernels.clear()
            operator.py_kernels.update(kernels)
            operator._dispatch_cache.clear()
        if not knew_composites:  # A list made meanwhile lacks those, and would break a later `torch.export`.
            _composite_operators.cache_clear()


@cache
def _redefined() -> list[Any]:
    names = [name for name in dir(aten) if name.lstrip("_").startswith("upsample_") and "backward" not in name]
    packets = [getattr(aten, name) for name in (*names, "dropout", "hardshrink", "softshrink")]
    return [getattr(packet, name) for packet in packets for name in ("default", "vec") if hasattr(packet, name)]


def _resize(operator: Any, image: torch.Tensor, sizes: Any, *others: Any) -> Any:
    *flags, scales = others
    return operator(image, upsample_compute_output_size(image.shape, sizes, scales), *flags, *scales or ())


def without(kind: type) -> AbstractContextManager[Any]:
    """Sets the innermost dispatch mode aside, and gives it, if it is of that kind."""
    return unrecorded() if isinstance(_get_current_dispatch_mode(), kind) else nullcontext()


@contextmanager
def for_real() -> Iterator[None]:
    """Operators run on real tensors, unseen."""
    with _disable_current_modes(), no_python_dispatcher():
        yield


def is_making_graph() -> bool:
    """Whether PyTorch's own tracer is recording the operators."""
    return get_proxy_mode() is not None


def same_sizes(first: Any, second: Any) -> bool:
    """Whether two lists of sizes are equal for all values of their symbols."""
    return len(first) == len(second) and statically_known_true(sym_eq(tuple(first), tuple(second)))


def depends_on_data(value: Any) -> bool:
    """Whether a number, or the size of a tensor, is known only once the graph has run."""
    leaves = [leaf for leaf in tree_leaves(value) if isinstance(leaf, (torch.Tensor, *SYMBOLIC))]
    # With autograd on, a loop's result is the last of its stacked steps, so its offset alone means nothing.
    return any(free_unbacked_symbols(leaf.shape if isinstance(leaf, torch.Tensor) else leaf) for leaf in leaves)


def python_source(expression: Any) -> str:
    """A SymPy expression as Python, which may refer to `math` and `torch`."""
    return str(PythonPrinter().doprint(expression))


def new_node(graph: torch.fx.Graph, kind: str, target: Any, args: Any, kwargs: Any, name: str | None = None) -> Any:
    """Like `create_node`, which objects to symbolic sizes that have no node of their own."""
    node = graph.create_node(kind, target, name=name)
    node._update_args_kwargs(tuple(args), dict(kwargs))
    return node


def written_arguments(operator: Any, args: Any, kwargs: Any) -> list[torch.Tensor]:
    """The tensors that a call of the operator writes to."""
    if not operator._schema.is_mutable:
        return []
    written = [
        args[position] if position < len(args) else kwargs.get(argument.name)
        for position, argument in enumerate(operator._schema.arguments)
        if argument.alias_info and argument.alias_info.is_write
    ]
    return [leaf for leaf in tree_leaves(written) if isinstance(leaf, torch.Tensor)]


def output_names(operator: Any) -> list[str]:
    """The `out=` arguments."""
    return [argument.name for argument in operator._schema.arguments if argument.is_out]


@cache
def pure_variant(operator: Any) -> Any:
    """`add` for `add_` and for `add.out`, or None."""

    def signature(candidate: Any) -> list[Any]:
        arguments = [item for item in candidate._schema.arguments if not item.is_out]
        return [(str(item.type), item.kwarg_only, item.default_value) for item in arguments]

    name = operator.overloadpacket.__name__
    packet = getattr(torch.ops.aten, name.removesuffix("_"), None) if operator.namespace == "aten" else None
    for overload in packet.overloads() if packet else ():
        candidate = getattr(packet, overload)
        if not candidate._schema.is_mutable and signature(candidate) == signature(operator):
            return candidate
    return None


@cache
def is_composite(operator: Any) -> bool:
    """Whether PyTorch defines it by other operators, on every device."""
    return bool(torch._C._dispatch_has_kernel(operator.name()) and operator._can_decompose())


def has_fake(operator: Any) -> bool:
    return torch._C.DispatchKey.Meta in operator.py_kernels


def returns_nothing(operator: Any) -> bool:
    return not operator._schema.returns


def example_value(expression: Any, values: Any) -> int:
    """What a size was in the call that was traced. `values` are fake inputs of that call."""
    numbers = [size for value in values for size in (value.shape if isinstance(value, torch.Tensor) else [value])]
    known = {number.node.expr: number.node.hint for number in numbers if isinstance(number, SYMBOLIC)}
    value = sympy.sympify(expression).xreplace(known)
    return int(value) if isinstance(value, int) or value.is_number else 1


def is_recorded(value: Any) -> bool:
    """Whether autograd knows the tensor. A view that was made of a weight under `no_grad` only says so."""
    return isinstance(value, torch.Tensor) and (
        value.grad_fn is not None or (value.requires_grad and not value._is_view())
    )


def keeps_version(input: torch.fx.Node) -> bool:
    """Whether Dynamo's graph writes to it only through `.data`, if at all."""
    return any(user.target is data_of for user in input.users) and not is_written(input.meta["example_value"])


def is_written(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and not value.is_inference() and value._version > 0


def was_written_under_autograd(value: Any) -> bool:
    return is_written(value) and value.grad_fn is not None


def example_number(number: Any) -> int:
    """Unlike `int`, this does not fix the size."""
    example: Any = number.node.hint if isinstance(number, torch.SymInt) else number
    return int(example)
