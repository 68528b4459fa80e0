"""A `parallel` for processes that have no OpenMP. It starts its threads for each call, so it keeps no state."""

import ctypes
from functools import cache
from typing import Any

import llvmlite.binding as llvm

from aicomp.runtime import cpu

# A team meets at barriers, so its size must be known before any member starts, and the system may refuse a thread.
# The members therefore wait for `size`, which is written once all that could be started have been.
PLAIN_THREADS = """
%Team = type {ptr, ptr, i64, i64}  ; The function, its argument, the size, and the last number that was taken.

declare i32 @pthread_create(ptr, ptr, ptr, ptr)
declare i32 @pthread_join(i64, ptr)
declare i32 @sched_yield()

define internal ptr @member(ptr %team) {
entry:
  %size_field = getelementptr %Team, ptr %team, i32 0, i32 2
  %number_field = getelementptr %Team, ptr %team, i32 0, i32 3
  %before = atomicrmw add ptr %number_field, i64 1 monotonic
  %number = add i64 %before, 1
  br label %check
check:
  %size = load atomic i64, ptr %size_field acquire, align 8
  %unknown = icmp eq i64 %size, 0
  br i1 %unknown, label %wait, label %work
wait:
  call i32 @sched_yield()
  br label %check
work:
  %job = load {ptr, ptr}, ptr %team
  %function = extractvalue {ptr, ptr} %job, 0
  %argument = extractvalue {ptr, ptr} %job, 1
  call void %function(ptr %argument, i64 %number, i64 %size)
  ret ptr null
}

define void @parallel(ptr %function, ptr %argument, i64 %most) {
entry:
  %team = alloca %Team
  %handles = alloca i64, i64 %most
  %half = insertvalue %Team zeroinitializer, ptr %function, 0
  %whole = insertvalue %Team %half, ptr %argument, 1
  store %Team %whole, ptr %team
  br label %count
count:
  %size = phi i64 [1, %entry], [%grown, %start]
  %wants_more = icmp slt i64 %size, %most
  br i1 %wants_more, label %start, label %work
start:
  %slot = getelementptr i64, ptr %handles, i64 %size
  %error = call i32 @pthread_create(ptr %slot, ptr null, ptr @member, ptr %team)
  %grown = add i64 %size, 1
  %started = icmp eq i32 %error, 0
  br i1 %started, label %count, label %work
work:
  %size_field = getelementptr %Team, ptr %team, i32 0, i32 2
  store atomic i64 %size, ptr %size_field release, align 8
  call void %function(ptr %argument, i64 0, i64 %size)
  br label %next
next:
  %joined = phi i64 [1, %work], [%after, %join]
  %are_left = icmp slt i64 %joined, %size
  br i1 %are_left, label %join, label %done
join:
  %place = getelementptr i64, ptr %handles, i64 %joined
  %handle = load i64, ptr %place
  call i32 @pthread_join(i64 %handle, ptr null)
  %after = add i64 %joined, 1
  br label %next
done:
  ret void
}
"""


@cache
def _plain_threads() -> Any:
    return cpu.link(llvm.JITLibraryBuilder().add_ir(PLAIN_THREADS), "parallel")


def parallel_for_this_process() -> int | None:
    """The address of a `parallel`, or None if there is an OpenMP pool, whose idle threads ours would compete with."""
    return None if hasattr(ctypes.CDLL(None), "GOMP_parallel") else int(_plain_threads()["parallel"])
