"""Makes tracing with symbolic sizes quicker, and its result hold for more sizes."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any
from unittest import mock

import torch
from torch.fx.experimental.proxy_tensor import get_proxy_mode
from torch.fx.experimental.sym_node import SymNode

# These only build an expression. Guards come from asking for its value, which is not remembered.
_METHODS = ("_add", "_sub", "_mul", "_eq", "_ne", "_lt", "_le", "_gt", "_ge", "_sym_max", "_and_", "_or_", "_mod")


@contextmanager
def improved() -> Iterator[None]:
    with ExitStack() as patches:
        choose = _without_guards(torch._C._select_conv_backend)
        patches.enter_context(mock.patch.object(torch._C, "_select_conv_backend", choose))
        for name in _METHODS:
            patches.enter_context(mock.patch.object(SymNode, name, _remembering(getattr(SymNode, name))))
        yield


def _without_guards(choose: Callable[..., Any]) -> Callable[..., Any]:
    """A fake convolution asks which library eager would call, to learn the result's layout. On the CPU that choice
    turns on the image's size, so each layer would add a size at which to compile again; the layout does not."""

    def unguarded(*args: Any, **kwargs: Any) -> Any:
        image = args[0] if args else kwargs["input"]
        sizes = getattr(getattr(image, "fake_mode", None), "shape_env", None)
        with sizes.suppress_guards() if sizes and image.device.type == "cpu" else nullcontext():
            return choose(*args, **kwargs)

    return unguarded


def _remembering(method: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    """A model's layers repeat the same few sums and comparisons of sizes."""
    results: dict[Any, Any] = {}

    def recall(left: Any, right: Any) -> Any:
        if type(right) is not SymNode or float in (left.pytype, right.pytype) or get_proxy_mode():
            return method(left, right)
        key = id(left.shape_env), left.expr, right.expr  # The result keeps its environment alive.
        if (result := results.get(key)) is None:
            result = results[key] = method(left, right)
        return result

    return recall
