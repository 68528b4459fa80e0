"""The private parts of PyTorch that a warm call needs. Those for tracing are in `capture`."""

import json
import sys
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._device import DeviceContext

_C: Any = torch._C
_guards = _C._dynamo.guards

FOLDER = f"{Path(torch.__file__).parent}/"
Operator = torch._ops.OpOverload
OPERATORS = (Operator, torch._ops.OpOverloadPacket, torch._ops.HigherOrderOperator)
allocate_cpu = _guards._empty_strided_cpu
autocast_disabled = _C._DisableAutocast
function_mode_count = _C._len_torch_function_stack
is_copy_on_write = _C._is_cow_tensor
lazy_copy = torch._lazy_clone  # It is made when either tensor is next written to.
keeps_graph = _C._autograd._get_current_graph_task_keep_graph  # Of the backward that is running.
next_step = _C._autograd._get_sequence_nr  # The number that autograd's next node will have.
running_step = _C._current_autograd_node
GlobalState = _guards.GlobalStateGuard
HOOK_TABLES = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")


def _offset_address(tensor: Tensor) -> int:
    return int(_C._data_address(tensor) + tensor.storage_offset() * tensor.element_size())


# Unlike `data_ptr`, this does not count as a write.
read_address: Callable[[Tensor], int] = getattr(Tensor, "const_data_ptr", _offset_address)


def find_operator(name: str) -> Any:
    """The inverse of `str` on an operator."""
    namespace, packet, overload = name.split(".")
    return getattr(getattr(getattr(torch.ops, namespace), packet), overload)


def tensor_checker(tensors: Sequence[Tensor], sizes: Sequence[Any], strides: Sequence[Any]) -> Callable[..., bool]:
    """A quick test that tensors are of the same kinds as these. A size or stride of None stands for any."""
    sizes, strides = [list(row) for row in sizes], [list(row) for row in strides]
    checker: Callable[..., bool]
    checker = _guards.TensorGuards(*tensors, dynamic_dims_sizes=sizes, dynamic_dims_strides=strides).check
    return checker


def is_plain(tensor: Tensor) -> bool:
    """Whether its elements lie in memory just as its address and strides say."""
    return (
        type(tensor) in (Tensor, torch.nn.Parameter)
        and tensor.layout == torch.strided
        and not (tensor.is_nested or tensor.is_quantized or tensor.is_meta or tensor._is_zerotensor())
        and not (_C._functorch.is_functorch_wrapped_tensor(tensor) or torch._is_functional_tensor(tensor))
    )


def is_batched(value: Any) -> bool:
    """Whether it is a tensor inside some form of `vmap`."""
    kinds = _C._functorch
    return isinstance(value, Tensor) and (kinds.is_batchedtensor(value) or kinds.is_legacy_batchedtensor(value))


def active_transform() -> str | None:
    """Names whatever is watching or rewriting PyTorch's operators, and would not see those of compiled code."""
    if _C._len_torch_dispatch_stack():
        return "a dispatch mode"
    if _C._are_functorch_transforms_active():
        return "a torch.func transform"
    if torch.autograd.forward_ad._current_level >= 0:
        return "forward-mode differentiation"
    return "torch.jit.trace" if _C._is_tracing() else None


def global_settings() -> dict[str, Any]:
    """Gradient mode, autocast, the default dtype and the like."""
    settings: dict[str, Any] = json.loads(GlobalState().__getstate__())
    del settings["num_threads"]
    return settings | {"default_device": default_devices()}


def default_devices() -> list[str | None]:
    """The device of each active torch function mode, or None for one that does something else."""
    modes = [_C._get_function_stack_at(depth) for depth in range(function_mode_count())]
    return [str(mode.device) if type(mode) is DeviceContext else None for mode in modes]


def mark_copy_on_write(tensor: Tensor) -> bool:
    """Makes `is_copy_on_write` true until the next write, if PyTorch allocated the memory."""
    try:
        lazy_copy(tensor.detach())
    except RuntimeError:
        return False
    return True


def has_other_owners(tensor: Tensor, aliases: Sequence[Tensor] = ()) -> bool:
    """Whether anything but these tensors and their bases, such as a DLPack capsule, holds on to the memory."""
    known: list[Any] = [owner for alias in (tensor, *aliases) for owner in (alias, alias._base)]
    owners = {id(owner): owner for owner in known if owner is not None}
    views = Counter(id(owner._base) for owner in owners.values())
    # Autograd holds on to tensors too, but DLPack refuses those.
    if any(owner._use_count() > 1 + views[key] and not owner.requires_grad for key, owner in owners.items()):
        return True
    storage = tensor.untyped_storage()
    return bool(_C._storage_Use_Count(storage._cdata) > len(owners) + 1)  # One is the Python storage object.


def is_only_owner(storages: list[torch.UntypedStorage], number: int) -> bool:
    """Whether nothing but the list holds that storage, be it a tensor or a Python variable."""
    unshared = [torch.UntypedStorage()]
    has_one_name = sys.getrefcount(storages[number]) == sys.getrefcount(unshared[0])
    return has_one_name and bool(_C._storage_Use_Count(storages[number]._cdata) == 1)


def native_addresses(tensor: Tensor) -> tuple[int, int, object]:
    """Those of the C++ tensor and storage, and a handle that keeps the second valid without keeping the data."""
    storage = tensor.untyped_storage()
    return tensor._cdata, storage._cdata, StorageWeakRef(storage)


def dispatch_keys(tensor: Tensor) -> int:
    return int(_C._dispatch_keys(tensor).raw_repr())
