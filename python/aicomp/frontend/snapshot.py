"""Tells in nanoseconds that some Python objects and tensors are just as they were.

Reading the thousands of attributes that a model's guards cover takes longer than a GPU takes to run the model. A
snapshot instead lists the machine words that would change with them (a count of a dictionary's changes, an object's
class, a tensor's sizes and address), and a native loop compares those. It stops at the first difference, and a pointer
comes before what it points to, so it never reads freed memory. An experiment checks that the words change as we expect;
on an interpreter where they do not, each method declines, and the caller reads the attributes after all.
"""

import ctypes
from array import array
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from aicomp.frontend import private
from aicomp.frontend.snapshot_code import TYPE_WORD, WORD, comparison, counter_of

_FIRST_FIELD = 2  # In `TensorImpl` and `StorageImpl`, after the virtual table and the reference counts.
_STORAGE_FIELDS = 5  # The address, its deleter and the deleter's argument, the device and the size.
_INLINE_DIMENSIONS = 5  # `TensorImpl` keeps longer lists of sizes elsewhere.
_MANAGED_DICT = 1 << 4  # The flag of classes whose instances have `__dict__` in the four words before them.


def _read(address: int, count: int) -> list[int]:
    return list((ctypes.c_uint64 * count).from_address(address))


class Snapshot:
    """Each `add` method tells whether the snapshot now covers what it was given."""

    def __init__(self, trust_layout: bool = False) -> None:
        self._words: dict[int, int] = {}
        self._triples = array("Q")
        self._kept: list[object] = []
        self._covers_dicts, self._covers_tensors = (True, True) if trust_layout else _experiment()

    def add_dict(self, table: dict[Any, Any]) -> bool:
        """Its keys and the identities of its values."""
        return self._covers_dicts and (counter := counter_of(table)) is not None and self._add(table, counter, 1)

    def add_type(self, value: object) -> bool:
        return self._covers_dicts and self._add(value, id(value) + TYPE_WORD * WORD, 1)

    def add_field(self, value: object, pointer: int) -> bool:
        """The field of a C structure that now holds this address."""
        first = -4 if type(value).__flags__ & _MANAGED_DICT else 0
        words = _read(id(value) + first * WORD, type(value).__basicsize__ // WORD - first)
        places = [id(value) + place * WORD for place, word in enumerate(words, first) if word == pointer]
        return bool(places) and all(self._add(value, place, 1) for place in places)

    def add_number(self, number: ctypes.c_int64, value: int) -> bool:
        """That it has this value, even if it has another by now."""
        self._kept.append(number)
        self._words[ctypes.addressof(number)] = value % (1 << 8 * WORD)
        return True

    def add_copies(self, copies: Sequence[tuple[int, ctypes.Array[ctypes.c_char]]]) -> None:
        """That each address holds what its copy does. They are compared last, once the words have held."""
        self._kept.append(copies)
        for address, copy in copies:
            self._triples.extend((address, ctypes.addressof(copy), len(copy)))

    def add_tensor(self, tensor: Tensor) -> bool:
        """Its type, sizes, strides and address, and whether it is copy-on-write. Not `requires_grad`."""
        fields, storage, handle = private.native_addresses(tensor)
        if not self._covers_tensors or tensor.dim() > _INLINE_DIMENSIONS or not self.add_field(tensor, fields):
            return False
        self._add(tensor, id(tensor) + TYPE_WORD * WORD, 1)
        self._add(tensor, fields + _FIRST_FIELD * WORD, _tensor_words() - _FIRST_FIELD)
        return self._add(handle, storage + _FIRST_FIELD * WORD, _STORAGE_FIELDS)

    def checker(self) -> Callable[[], int]:
        """A function that is true while nothing that was added has changed. It needs the snapshot kept alive."""
        pairs = array("Q", [number for pair in self._words.items() for number in pair])
        # The interpreter's lock stops other threads from changing objects meanwhile. Copies alone may take long.
        compare = comparison(keeps_lock=bool(pairs))
        return partial(compare, pairs.tobytes() + bytes(WORD) + self._triples.tobytes() + bytes(WORD))

    def _add(self, owner: object, address: int, count: int) -> bool:
        self._kept.append(owner)
        for place, word in enumerate(_read(address, count)):
            self._words.setdefault(address + place * WORD, word)
        return True


def version_of(table: dict[Any, Any]) -> int:
    """A number that changes with the dictionary, wherever `Snapshot.add_dict` succeeds."""
    return _read(counter, 1)[0] if (counter := counter_of(table)) else 0


@cache
def _tensor_words() -> int:
    """The length of `TensorImpl`, whose last field is its dispatch keys, or 0."""
    with torch.inference_mode(False):
        tensor = torch.empty(3, device="cpu")
    fields, keys = private.native_addresses(tensor)[0], private.dispatch_keys(tensor)
    longest = 26  # PyTorch asserts this when it is built.
    return next((place + 1 for place in range(longest) if _read(fields + place * WORD, 1) == [keys]), 0)


@cache
def _experiment() -> tuple[bool, bool]:
    """Whether snapshots see each kind of change to dictionaries, and to tensors."""

    def sees(add: Callable[[Snapshot, Any], bool], value: Any, change: Callable[[], object]) -> bool:
        snapshot = Snapshot(trust_layout=True)
        if not add(snapshot, value):
            return False
        check = snapshot.checker()
        change()
        return not check()

    class Instance:
        value = 0

        def count(self) -> None:
            self.value += 1

        def forget(self) -> None:
            del self.value

    # The interpreter specialises an assignment that it has run a few times, here on objects with no `__dict__` yet.
    for _ in range(100):
        (instance := Instance()).count()
    covers_dicts = all(
        sees(Snapshot.add_dict, vars(instance), step) for step in [instance.count] * 100 + [instance.forget]
    )
    if ctypes.sizeof(ctypes.c_void_p) != WORD or not _tensor_words():
        return covers_dicts, False
    with torch.inference_mode(False):
        tensor = torch.empty(2, 2, 4, dtype=torch.float32, device="cpu")
        private.mark_copy_on_write(tensor)
        changes: list[Callable[[], object]] = [
            tensor.data_ptr,
            lambda: tensor.transpose_(0, 1),
            lambda: tensor.as_strided_((1, 1, 1), (1, 1, 1)),
            lambda: tensor.as_strided_((1, 1, 1), (1, 1, 1), 1),
            lambda: setattr(tensor, "data", tensor.view(torch.int32)),
            lambda: tensor.untyped_storage().resize_(4096),
        ]
        return covers_dicts, all(sees(Snapshot.add_tensor, tensor, change) for change in changes)
