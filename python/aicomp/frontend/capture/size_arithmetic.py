"""Makes tracing with symbolic sizes quicker: a model's layers repeat the same few sums and comparisons of sizes."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest import mock

from torch.fx.experimental.proxy_tensor import get_proxy_mode
from torch.fx.experimental.sym_node import SymNode

# These only build an expression. Guards come from asking for its value, which is not remembered.
_METHODS = ("_add", "_sub", "_mul", "_eq", "_ne", "_lt", "_le", "_gt", "_ge", "_sym_max", "_and_", "_or_")


@contextmanager
def remembered() -> Iterator[None]:
    with ExitStack() as patches:
        for name in _METHODS:
            patches.enter_context(mock.patch.object(SymNode, name, _remembering(getattr(SymNode, name))))
        yield


def _remembering(method: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    results: dict[Any, Any] = {}

    def recall(left: Any, right: Any) -> Any:
        if type(right) is not SymNode or float in (left.pytype, right.pytype) or get_proxy_mode():
            return method(left, right)
        key = id(left.shape_env), left.expr, right.expr  # The result keeps its environment alive.
        if (result := results.get(key)) is None:
            result = results[key] = method(left, right)
        return result

    return recall
