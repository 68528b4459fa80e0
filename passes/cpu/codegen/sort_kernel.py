"""Sorting one line: by the bytes of its keys if most of it is wanted, and otherwise through a heap."""

from mlir.dialects import scf

from aicomp.dialects import elementwise, scalar
from aicomp.dialects.function import size_hints
from aicomp.dialects.scalar import Scalar, holds, select
from aicomp.dialects.types import type_of
from aicomp.dtypes import DType
from aicomp.passes.cpu.codegen.emitter import Mask
from aicomp.passes.cpu.codegen.lines import RESULT, Line, LineTask
from aicomp.passes.registry import module_of
from aicomp.symbolic import ZERO, Expr, ceil_divide, expr

DIGITS = 256
HEAP_SHARE = 16  # A heap is quicker for less than this part of a line.


def write_sort(task: LineTask) -> None:
    size, count = type_of(task.op.input).shape[task.axis], task.op.type.shape[task.axis]
    is_most = (HEAP_SHARE * count - size).evaluate(size_hints(module_of(task.op.operation))) >= 0
    (_by_digits if is_most else _by_heap)(task, size, count)


def _key(value: Scalar, descending: bool) -> Scalar:
    """An integer whose low bytes, as many as the value has, are in its order. NaNs are equal, and so are zeros."""
    dtype = DType.int64 if value.dtype.bits == 64 else DType.int32
    if value.dtype.is_float:
        bits = select(value.equals(0), value.like(0), value).bitcast(dtype)
        key = select(scalar.is_nan(value), bits.like(-1), bits ^ (bits >> dtype.bits - 1 | 1 << dtype.bits - 1))
    else:
        key = value.to(dtype) ^ value.dtype.is_signed << value.dtype.bits - 1
    return ~key if descending else key


def _by_digits(task: LineTask, size: Expr, count: Expr) -> None:
    """Each pass deals the elements out by one byte, lowest first, and keeps equal ones in order."""
    (line,), passes = task.lines, type_of(task.op.input).dtype.bytes
    dtype = DType.int64 if passes == 8 else DType.int32
    keys, places = task.array(dtype, 2 * size), task.array(DType.int64, 2 * size)  # Each pass fills the other half.
    ends = task.array(DType.int64, expr(passes * DIGITS))

    def bucket(key: Scalar, byte: Scalar) -> Scalar:
        return (key.to(DType.int64) >> byte * 8 & DIGITS - 1) + byte * DIGITS

    def claim(slot: Scalar) -> Scalar:
        ends[slot] = (taken := ends[slot]) + 1
        return taken

    def clear(slot: Expr) -> None:
        ends[slot] = scalar.index(ZERO)

    def tally(position: Expr) -> None:
        key = task.hold(_key(task.read(0, line, position), task.op["descending"]))
        keys[position], places[position] = key, scalar.index(position)
        for byte in range(passes):
            claim(bucket(key, scalar.constant(byte, DType.int64)))

    def one_pass(byte: Expr) -> None:
        source, destination = byte % 2 * size, (byte + 1) % 2 * size

        def accumulate(digit: Expr, total: Scalar) -> list[Scalar]:
            own, ends[byte * DIGITS + digit] = ends[byte * DIGITS + digit], total
            return [total + own]

        def deal(position: Expr) -> None:
            key, place = keys[source + position], places[source + position]
            slot = claim(bucket(key, scalar.index(byte)))
            keys[slot], places[slot] = key, place

        task.repeat(DIGITS, accumulate, [scalar.index(destination)])
        task.repeat(size, deal)

    task.repeat(passes * DIGITS, clear)
    task.repeat(size, tally)
    task.repeat(passes, one_pass)
    task.repeat(count, lambda position: task.write(line, position, places[passes % 2 * size + position]))


def _by_heap(task: LineTask, size: Expr, count: Expr) -> None:
    """The result is a heap of the positions that come first, with the last of them on top; then it is sorted."""
    emitter, (line,) = task.emitter, task.lines

    def is_after(first: Scalar, second: Scalar) -> Scalar:
        high, low = (second, first) if task.op["descending"] else (first, second)
        return (high > low) | (scalar.is_nan(high) & ~scalar.is_nan(low))

    def follows(first: Scalar, second: Scalar) -> Scalar:
        keys = [task.read(0, line, position) for position in (first, second)]
        return is_after(*keys) | (~is_after(*keys[::-1]) & (first > second))

    def sink(element: Scalar, start: Expr, end: Expr) -> None:
        """Puts the element in the hole at `start`, or as far below as it belongs."""
        hole, last = emitter.value(scalar.index(start)), task.hold(scalar.index(end - 1))
        loop = scf.WhileOp([hole.type] * 3, [hole])
        with emitter.inside(before := loop.before.blocks.append(hole.type)):
            parent = emitter.bind(before.arguments[0], DType.int64)
            left, right = (elementwise.minimum(parent * 2 + side, last) for side in (1, 2))
            first, second = task.read(RESULT, line, left), task.read(RESULT, line, right)
            is_right = task.hold(follows(second, first))
            child, risen = select(is_right, right, left), select(is_right, second, first)
            goes_on = (parent * 2 < last) & follows(risen, element)
            scf.ConditionOp(emitter.value(goes_on), [emitter.value(value) for value in (parent, child, risen)])
        with emitter.inside(after := loop.after.blocks.append(*[hole.type] * 3)):
            parent, child, risen = (emitter.bind(value, DType.int64) for value in after.arguments)
            task.write(line, parent, risen)
            scf.YieldOp([emitter.value(child)])
        task.write(line, emitter.bind(loop.results[0], DType.int64), element)

    def offer(position: Expr) -> None:
        candidate = scalar.index(position)
        task.repeat_if(follows(task.read(RESULT, line, ZERO), candidate), 1, lambda _: sink(candidate, ZERO, count))

    def screen(step: Expr) -> None:
        """Soon, hardly any vector holds an element that beats the top."""
        first, lane = count + step * emitter.lanes, emitter.lane.expr
        inside, top = holds(size - 1 - first - lane), task.read(0, line, task.read(RESULT, line, ZERO))
        beats = inside & is_after(top, task.read(0, Line(line.origin, inside), first + lane))
        found = emitter.bind(emitter.any(beats, Mask()), DType.bool)
        length = elementwise.minimum(scalar.index(size - first), scalar.constant(emitter.lanes, DType.int64))
        task.repeat_if(found, task.as_index(length), lambda offset: offer(first + offset))

    def pop(step: Expr) -> None:
        end = count - 1 - step
        element = task.read(RESULT, line, end)
        task.write(line, end, task.read(RESULT, line, ZERO))
        sink(element, ZERO, end)

    task.repeat(count, lambda position: task.write(line, position, scalar.index(position)))
    task.repeat(count // 2, lambda step: sink(scalar.index(count // 2 - 1 - step), count // 2 - 1 - step, count))
    task.repeat(ceil_divide(size - count, emitter.lanes), screen)
    task.repeat(count - 1, pop)
