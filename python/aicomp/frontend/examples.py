"""What is kept of each call that was compiled, so that `aicomp.save` can trace its like. It holds on to no data."""

from typing import Any, NamedTuple

import torch


class TensorExample(NamedTuple):
    dtype: torch.dtype
    shape: tuple[int, ...]
    device: str
    marked: frozenset[int]  # The axes that the caller marked as dynamic.


class Other(NamedTuple):
    """An argument that is neither a tensor nor a plain constant."""

    kind: str


Example = dict[int | str, Any]  # By position or keyword.


def describe_call(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Example:
    def describe(value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            marks = [getattr(value, f"_dynamo_{kind}_indices", ()) for kind in ("dynamic", "weak_dynamic")]
            return TensorExample(value.dtype, tuple(value.shape), value.device.type, frozenset().union(*marks))
        return value if value is None or type(value) in (bool, int, float, str) else Other(type(value).__name__)

    given: Example = {**dict(enumerate(args)), **kwargs}  # type: ignore[dict-item]
    return {key: describe(value) for key, value in given.items()}
