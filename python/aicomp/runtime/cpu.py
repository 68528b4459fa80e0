"""Loads a CPU program and calls it.

An entry point is `int64_t f(const int64_t *call)`. `call` holds the `Word`s, then the run-time sizes, then the
addresses of the inputs and of the outputs. It returns a `Status`; or, having done nothing, minus the bytes that the
workspace must have. `parallel(fn, arg, n)` must call `fn(arg, thread, threads)` on at most `n` threads at once.
"""

import contextlib
import ctypes
import itertools
import mmap
import struct
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from enum import IntEnum
from functools import cache
from typing import Any

import llvmlite.binding as llvm

from aicomp import extensions
from aicomp.runtime.program import Kernel, Program

ENTRY_POINTS = ("main", "prepare")
HUGE_PAGE = 2 << 20
_MADV_COLLAPSE, _COLLAPSE_DELAY = 25, 0.02  # Linux 6.1 and later has it; and seconds.
Word = IntEnum("Word", ["PARALLEL", "PREPARED", "WORKSPACE", "WORKSPACE_BYTES", "THREADS"], start=0)

# `parallel` on the OpenMP pool that the process already has, so that PyTorch's threads and ours do not compete.
_OPENMP_ADAPTER = """
declare void @GOMP_parallel(ptr, ptr, i32, i32)
declare i32 @omp_get_thread_num()
declare i32 @omp_get_num_threads()

define internal void @member(ptr %job) {
  %pair = load {ptr, ptr}, ptr %job
  %function = extractvalue {ptr, ptr} %pair, 0
  %argument = extractvalue {ptr, ptr} %pair, 1
  %number = call i32 @omp_get_thread_num()
  %count = call i32 @omp_get_num_threads()
  %thread = zext i32 %number to i64
  %threads = zext i32 %count to i64
  call void %function(ptr %argument, i64 %thread, i64 %threads)
  ret void
}

define void @parallel(ptr %function, ptr %argument, i64 %threads) {
  %job = alloca {ptr, ptr}
  %half = insertvalue {ptr, ptr} poison, ptr %function, 0
  %pair = insertvalue {ptr, ptr} %half, ptr %argument, 1
  store {ptr, ptr} %pair, ptr %job
  %count = trunc i64 %threads to i32
  call void @GOMP_parallel(ptr @member, ptr %job, i32 %count, i32 0)
  ret void
}
"""
Watcher = Callable[[Sequence[Kernel], Sequence[int]], None]
_watchers: list[Watcher] = []
_madvise = ctypes.CDLL(None).madvise
_madvise.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)
_names, _linking = itertools.count(), threading.RLock()


def ask_for_huge_pages(address: int, size: int) -> None:
    """For the whole huge pages within memory that has not been touched yet. The system is free to refuse."""
    skipped = -address % HUGE_PAGE
    if size - skipped >= HUGE_PAGE and hasattr(mmap, "MADV_HUGEPAGE"):
        _madvise(address + skipped, (size - skipped) // HUGE_PAGE * HUGE_PAGE, mmap.MADV_HUGEPAGE)


class Block:
    """Memory that is aligned to a page, and on huge pages where the system gives them: those spare the TLB.

    A loaded model starts without them, since finding and clearing them can take longer than all the rest of its start.
    """

    def __init__(self, size: int, huge_pages: bool = True) -> None:
        slack = HUGE_PAGE if huge_pages and size >= HUGE_PAGE // 8 else 1
        try:
            self._pages = mmap.mmap(-1, size + 2 * slack, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
        except (OSError, OverflowError) as error:
            raise MemoryError(f"aicomp could not allocate {size:,} bytes for a call") from error
        start = ctypes.addressof(ctypes.c_char.from_buffer(self._pages))
        self.address, self.size = start + -start % slack, size
        if huge_pages:
            ask_for_huge_pages(start, len(self._pages))

    def move_to_huge_pages(self) -> None:
        """In the background, once the call in progress has had time to end. It gains a ResNet about 5%."""
        if self.size >= HUGE_PAGE and hasattr(mmap, "MADV_HUGEPAGE"):
            timer = threading.Timer(_COLLAPSE_DELAY, lambda: _madvise(self.address, self.size, _MADV_COLLAPSE))
            timer.daemon = True
            timer.start()


@cache
def _linker() -> Any:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    return llvm.create_lljit_compiler(use_jit_link=True)


def link(builder: Any, *symbols: str) -> Any:
    for symbol in symbols:
        builder.export_symbol(symbol)
    with _linking:
        return builder.add_current_process().link(_linker(), f"aicomp{next(_names)}")


@cache
def openmp() -> Any:
    return link(llvm.JITLibraryBuilder().add_ir(_OPENMP_ADAPTER), "parallel")


@contextlib.contextmanager
def watching_kernels(watcher: Watcher) -> Iterator[None]:
    """After each call meanwhile, gives the watcher its kernels and the ticks of the processor's clock in each."""
    _watchers.append(watcher)
    try:
        yield
    finally:
        _watchers.remove(watcher)


@contextlib.contextmanager
def record_kernels() -> Iterator[list[tuple[Kernel, int]]]:
    """Collects each kernel that runs meanwhile, with its ticks."""
    recording: list[tuple[Kernel, int]] = []
    with watching_kernels(lambda kernels, ticks: recording.extend(zip(kernels, ticks, strict=True))):
        yield recording


def _ticks(kernels: Sequence[Kernel], workspace: Block) -> list[int]:
    """A call leaves a reading for the start of each kernel, and one for its end, at the start of its workspace."""
    readings = (ctypes.c_int64 * (len(kernels) + 1)).from_address(workspace.address)
    return [max(end - start, 0) for start, end in itertools.pairwise(readings)]


class Executable:
    """A loaded program and its prepared memory. Any number of threads may call it at once; each holds no GIL.

    It keeps its workspaces, unless `borrow(size)` gives one, with an `address` and a `size`, for the length of a call.
    `functions` has the users' kernels, by symbol.
    """

    def __init__(
        self,
        program: Program,
        parallel: int | None = None,
        borrow: Callable[[int], Any] | None = None,
        functions: Mapping[str, Any] = extensions.FUNCTIONS,
        huge_pages: bool = True,
    ) -> None:
        self._parallel, self._borrow = parallel or openmp()["parallel"], borrow
        self._has_huge_pages = huge_pages
        names = ENTRY_POINTS[: 1 + bool(program.prepared_bytes)]
        builder = llvm.JITLibraryBuilder()
        for code in (program.code, *program.more_code):
            builder.add_object_img(code)
        for symbol, function in functions.items():
            builder.import_symbol(symbol, extensions.address_of(function))
        self._library = link(builder, *names)
        self.program, self._prepared, self._idle = program, Block(program.prepared_bytes, huge_pages), [Block(0)]
        words = program.size_count + program.input_count
        #: run(threads, *sizes, *input addresses, *output addresses) -> status
        self.run = self._bind("main", words + program.output_count)
        self._prepare = self._bind("prepare", words, keeps_workspace=False) if program.prepared_bytes else None

    def prepare(self, threads: int, *sizes_and_inputs: int) -> None:
        """Must come before the first run, and after any change to an input in `program.prepared_from`."""
        if self._prepare:
            self._prepare(threads, *sizes_and_inputs)
            if not self._has_huge_pages:
                self._prepared.move_to_huge_pages()

    def latest_ticks(self) -> list[int] | None:
        """The time that each kernel took in the latest call, if its workspace is still here."""
        return next((_ticks(self.program.kernels, workspace) for workspace in self._idle[-1:] if workspace.size), None)

    def _bind(self, name: str, words: int, keeps_workspace: bool = True) -> Callable[..., int]:
        function = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_char_p)(self._library[name])
        pack = struct.Struct(f"{len(Word) + words}q").pack
        parallel, owned = self._parallel, (self._library, self._prepared)
        prepared, kernels, idle = self._prepared.address, self.program.kernels, self._idle if keeps_workspace else []
        borrow, empty = self._borrow, Block(0)

        def call(*values: int) -> int:
            try:
                workspace = idle.pop()
            except IndexError:
                workspace = empty
            while (status := function(pack(parallel, prepared, workspace.address, workspace.size, *values))) < 0:
                workspace = (borrow or Block)(-status)
            if keeps_workspace:
                for watcher in _watchers:
                    watcher(kernels, _ticks(kernels, workspace))
                idle.append(empty if borrow else workspace)
            return status  # type: ignore[no-any-return]

        call.owned = owned  # type: ignore[attr-defined]
        return call
