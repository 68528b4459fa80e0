"""A `parallel` for processes that have no OpenMP.

A thread that has done its share stays for a millisecond or two, in case another call wants it, and then ends. So calls
in a row start no threads, and nothing is left to shut down, or to go stale in a forked process.
"""

import ctypes
from functools import cache
from typing import Any

import llvmlite.binding as llvm

from aicomp.runtime import cpu

# A team meets at barriers, so its size must be known before any member starts, and the system may refuse a thread.
# The members therefore wait for `size`, which is written once all have been found. Waits are counted in yields.
PLAIN_THREADS = """
%Team = type {ptr, ptr, i64, i64, i64}  ; The function, its argument, the size, and how many have started and finished.

@offer = internal global ptr null, align 128  ; A team that wants one more member. Whoever takes it has joined.
@process = internal global i32 0

declare i32 @getpid()
declare i32 @pthread_create(ptr, ptr, ptr, ptr)
declare i32 @pthread_detach(i64)
declare i32 @sched_yield()

; Whether the word becomes other than the value before the patience runs out.
define internal i1 @await_change(ptr %word, i64 %value, i64 %patience) {
entry:
  br label %check
check:
  %waited = phi i64 [0, %entry], [%longer, %wait]
  %present = load atomic i64, ptr %word acquire, align 8
  %is_same = icmp eq i64 %present, %value
  %is_patient = icmp ult i64 %waited, %patience
  %goes_on = and i1 %is_same, %is_patient
  br i1 %goes_on, label %wait, label %done
wait:
  call i32 @sched_yield()
  %longer = add i64 %waited, 1
  br label %check
done:
  %has_changed = xor i1 %is_same, true
  ret i1 %has_changed
}

define internal ptr @member(ptr %first) {
entry:
  br label %work
work:
  %team = phi ptr [%first, %entry], [%taken, %take]
  %size_field = getelementptr %Team, ptr %team, i32 0, i32 2
  %started = getelementptr %Team, ptr %team, i32 0, i32 3
  %finished = getelementptr %Team, ptr %team, i32 0, i32 4
  %before = atomicrmw add ptr %started, i64 1 monotonic
  %number = add i64 %before, 1
  call i1 @await_change(ptr %size_field, i64 0, i64 -1)
  %size = load atomic i64, ptr %size_field acquire, align 8
  %job = load {ptr, ptr}, ptr %team
  %function = extractvalue {ptr, ptr} %job, 0
  %argument = extractvalue {ptr, ptr} %job, 1
  call void %function(ptr %argument, i64 %number, i64 %size)
  atomicrmw add ptr %finished, i64 1 release
  br label %linger
linger:
  %is_offered = call i1 @await_change(ptr @offer, i64 0, i64 8000)
  br i1 %is_offered, label %take, label %done
take:
  %taken = atomicrmw xchg ptr @offer, ptr null acq_rel
  %has_team = icmp ne ptr %taken, null
  br i1 %has_team, label %work, label %linger
done:
  ret ptr null
}

; Whether a thread that was lingering has joined.
define internal i1 @recruit(ptr %team) {
entry:
  %posting = cmpxchg ptr @offer, ptr null, ptr %team acq_rel monotonic
  %is_posted = extractvalue {ptr, i1} %posting, 1
  br i1 %is_posted, label %wait, label %fail
wait:
  %address = ptrtoint ptr %team to i64
  call i1 @await_change(ptr @offer, i64 %address, i64 20)
  %withdrawal = cmpxchg ptr @offer, ptr %team, ptr null acq_rel monotonic
  %is_withdrawn = extractvalue {ptr, i1} %withdrawal, 1
  %has_joined = xor i1 %is_withdrawn, true
  ret i1 %has_joined
fail:
  ret i1 false
}

define void @parallel(ptr %function, ptr %argument, i64 %most) {
entry:
  %team = alloca %Team
  %handle = alloca i64
  %half = insertvalue %Team zeroinitializer, ptr %function, 0
  %whole = insertvalue %Team %half, ptr %argument, 1
  store %Team %whole, ptr %team
  %id = call i32 @getpid()
  %known = atomicrmw xchg ptr @process, i32 %id acq_rel
  %is_new = icmp ne i32 %id, %known
  %was_used = icmp ne i32 %known, 0
  %is_forked = and i1 %is_new, %was_used
  br i1 %is_forked, label %forget, label %count
forget:
  store atomic ptr null, ptr @offer release, align 8
  br label %count
count:
  %size = phi i64 [1, %entry], [1, %forget], [%grown, %ask], [%grown, %detach]
  %may_ask = phi i1 [true, %entry], [false, %forget], [true, %ask], [false, %detach]
  %grown = add i64 %size, 1
  %wants_more = icmp slt i64 %size, %most
  br i1 %wants_more, label %find, label %work
find:
  br i1 %may_ask, label %ask, label %start
ask:
  %has_joined = call i1 @recruit(ptr %team)
  br i1 %has_joined, label %count, label %start
start:
  %error = call i32 @pthread_create(ptr %handle, ptr null, ptr @member, ptr %team)
  %has_started = icmp eq i32 %error, 0
  br i1 %has_started, label %detach, label %work
detach:
  %thread = load i64, ptr %handle
  call i32 @pthread_detach(i64 %thread)
  br label %count
work:
  %size_field = getelementptr %Team, ptr %team, i32 0, i32 2
  %finished = getelementptr %Team, ptr %team, i32 0, i32 4
  store atomic i64 %size, ptr %size_field release, align 8
  call void %function(ptr %argument, i64 0, i64 %size)
  %others = sub i64 %size, 1
  br label %check
check:
  %present = load atomic i64, ptr %finished acquire, align 8
  %are_done = icmp eq i64 %present, %others
  br i1 %are_done, label %done, label %wait
wait:
  call i1 @await_change(ptr %finished, i64 %present, i64 -1)
  br label %check
done:
  ret void
}
"""


@cache
def _plain_threads() -> Any:
    """It only waits, so it is not optimised: that would take longer than a small model takes to load."""
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    machine = llvm.Target.from_default_triple().create_target_machine(opt=0, reloc="pic", codemodel="small")
    code = machine.emit_object(llvm.parse_assembly(PLAIN_THREADS))
    return cpu.link(llvm.JITLibraryBuilder().add_object_img(code), "parallel")


def parallel_for_this_process() -> int | None:
    """The address of a `parallel`, or None if there is an OpenMP pool, whose idle threads ours would compete with."""
    return None if hasattr(ctypes.CDLL(None), "GOMP_parallel") else int(_plain_threads()["parallel"])
