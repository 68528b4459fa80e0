"""`torch.cond` and `torch.while_loop` around compiled branches."""

from collections.abc import Callable, Sequence
from typing import Any

Branch = Callable[..., Sequence[Any]]


def cond(predicate: Any, if_true: Branch, if_false: Branch, operands: Sequence[Any]) -> Sequence[Any]:
    return (if_true if predicate else if_false)(*operands)


def while_loop(test: Branch, body: Branch, carried: Sequence[Any], others: Sequence[Any]) -> Sequence[Any]:
    values = carried
    while test(*values, *others)[0]:
        values = body(*values, *others)
    return [value.clone() for value in values] if values is carried else values
