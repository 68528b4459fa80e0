"""The native code behind snapshots: loops that compare memory, and a watcher that counts changes to dictionaries."""

import ctypes
from collections.abc import Callable
from functools import cache, reduce
from typing import Any

import llvmlite.binding as llvm
from llvmlite import ir

WORD = 8
TYPE_WORD = 1  # In `PyObject`.
_MODIFIED = 1  # PyDict_EVENT_MODIFIED
_INT, _WORD, _WORDS = ir.IntType(32), ir.IntType(64), ir.IntType(64).as_pointer()
# Dictionaries share counters by their addresses. A change to one then passes for a change to another, which is safe.
_COUNTERS, _OBJECT_ALIGNMENT = 65521, 16
_counters = (ctypes.c_int64 * _COUNTERS)()

_add_watcher = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_void_p)(("PyDict_AddWatcher", ctypes.pythonapi))
_watch = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_int, ctypes.py_object)(("PyDict_Watch", ctypes.pythonapi))
_keep_for_ever = ctypes.PYFUNCTYPE(None, ctypes.py_object)(("Py_IncRef", ctypes.pythonapi))


def counter_of(table: dict[Any, Any]) -> int | None:
    """The address of a word that changes with the dictionary from now on, unless Python has no watcher to spare."""
    if (watcher := _watcher()) is None:
        return None
    _watch(watcher, table)
    return ctypes.addressof(_counters) + id(table) // _OBJECT_ALIGNMENT % _COUNTERS * WORD


@cache
def comparison(keeps_lock: bool) -> Callable[[bytes], int]:
    """Whether (address, word) pairs all hold, and then (address, address of a copy, size) triples. Zeros end both."""
    native = (ctypes.PYFUNCTYPE if keeps_lock else ctypes.CFUNCTYPE)(ctypes.c_int)(_library()["unchanged"])
    native.argtypes = None  # type: ignore[assignment]
    return native


@cache
def _watcher() -> int | None:
    try:
        return int(_add_watcher(_library()["count_change"]))
    except RuntimeError:
        return None


@cache
def _library() -> Any:
    module = ir.Module()
    names = [write(module).name for write in (_write_comparison, _write_watcher)]
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    engine, linker = llvm.create_lljit_compiler(), llvm.JITLibraryBuilder().add_ir(module)
    library = reduce(llvm.JITLibraryBuilder.export_symbol, names, linker).link(engine, "snapshot")
    _keep_for_ever((engine, library, _counters))  # The watcher hears of dictionaries until the interpreter has gone.
    return library


def _write_comparison(module: ir.Module) -> ir.Function:
    function = ir.Function(module, ir.FunctionType(_INT, [_WORDS]), "unchanged")
    builder = ir.IRBuilder(function.append_basic_block())
    compare = _c_function(builder, ctypes.CDLL(None).memcmp, ir.FunctionType(_INT, [_WORD] * 3))

    def word_differs(address: ir.Value, word: ir.Value) -> ir.Value:
        return builder.icmp_unsigned("!=", builder.load(builder.inttoptr(address, _WORDS)), word)

    def copy_differs(*triple: ir.Value) -> ir.Value:
        return builder.icmp_unsigned("!=", builder.call(compare, triple), _INT(0))

    _write_loop(builder, _write_loop(builder, function.args[0], 2, word_differs), 3, copy_differs)
    builder.ret(_INT(1))
    return function


def _write_loop(builder: ir.IRBuilder, first: ir.Value, words: int, differs: Callable[..., ir.Value]) -> ir.Value:
    """Returns 0 at the first record of that many words that differs. Gives the address after the closing zero."""
    start, (loop, compare, different, done) = builder.block, (builder.append_basic_block() for _ in range(4))
    builder.branch(loop)
    builder.position_at_end(loop)
    record = builder.phi(_WORDS)
    address = builder.load(record)
    builder.cbranch(builder.icmp_unsigned("==", address, _WORD(0)), done, compare)
    builder.position_at_end(compare)
    rest = [builder.load(builder.gep(record, [_WORD(place)])) for place in range(1, words)]
    record.add_incoming(first, start)
    record.add_incoming(builder.gep(record, [_WORD(words)]), compare)
    builder.cbranch(differs(address, *rest), different, loop)
    ir.IRBuilder(different).ret(_INT(0))
    builder.position_at_end(done)
    return builder.gep(record, [_WORD(1)])


def _c_function(builder: ir.IRBuilder, function: Any, signature: ir.FunctionType) -> ir.Value:
    return builder.inttoptr(_WORD(ctypes.cast(function, ctypes.c_void_p).value), signature.as_pointer())


def _write_watcher(module: ir.Module) -> ir.Function:
    """Python calls it before each change, even if an attribute only gets the value that it has."""
    function = ir.Function(module, ir.FunctionType(_INT, [_INT, _WORD, _WORDS, _WORD]), "count_change")
    builder, (event, table, key, value) = ir.IRBuilder(function.append_basic_block()), function.args
    look_up = _c_function(builder, ctypes.pythonapi.PyDict_GetItem, ir.FunctionType(_WORD, [_WORD, _WORDS]))
    with builder.if_then(builder.icmp_unsigned("==", event, _INT(_MODIFIED))):
        kind = builder.load(builder.gep(key, [_WORD(TYPE_WORD)]))
        with builder.if_then(builder.icmp_unsigned("==", kind, _WORD(id(str)))):  # Its hash runs no Python.
            current = builder.call(look_up, [table, key])
            with builder.if_then(builder.icmp_unsigned("==", current, value)):
                builder.ret(_INT(0))
    number = builder.urem(builder.udiv(table, _WORD(_OBJECT_ALIGNMENT)), _WORD(_COUNTERS))
    counter = builder.gep(builder.inttoptr(_WORD(ctypes.addressof(_counters)), _WORDS), [number])
    builder.store(builder.add(builder.load(counter), _WORD(1)), counter)
    builder.ret(_INT(0))
    return function
