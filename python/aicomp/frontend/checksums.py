"""Tells whether pages of memory have changed, by reading them once on all of PyTorch's threads.

A page's checksum is NH, the hash of UMAC, with a random key: any change goes unseen with a chance of at most 2^-32.
"""

from __future__ import annotations

import ctypes
import os
import struct
from array import array
from functools import cache
from typing import Any

import llvmlite.binding as llvm
import torch

from aicomp.runtime import cpu

PAGE = 4096
_LEAST_SHARE = 64  # Pages that repay waking a thread.
_KEY = os.urandom(PAGE)
# A job is the count of pages, and the addresses of the key, of the list of pages and of their checksums.
_CODE = f"""
define void @checksums(ptr %job, i64 %thread, i64 %threads) {{
start:
  %fields = load {{i64, ptr, ptr, ptr}}, ptr %job
  %count = extractvalue {{i64, ptr, ptr, ptr}} %fields, 0
  %key = extractvalue {{i64, ptr, ptr, ptr}} %fields, 1
  %pages = extractvalue {{i64, ptr, ptr, ptr}} %fields, 2
  %sums = extractvalue {{i64, ptr, ptr, ptr}} %fields, 3
  %low = mul i64 %count, %thread
  %high = add i64 %low, %count
  %first = udiv i64 %low, %threads
  %end = udiv i64 %high, %threads
  br label %more
more:
  %number = phi i64 [%first, %start], [%next, %store]
  %is_left = icmp ult i64 %number, %end
  br i1 %is_left, label %page, label %done
page:
  %entry = getelementptr ptr, ptr %pages, i64 %number
  %data = load ptr, ptr %entry
  br label %line
line:
  %offset = phi i64 [0, %page], [%further, %line]
  %totals = phi <16 x i64> [zeroinitializer, %page], [%added, %line]
  %data_at = getelementptr i8, ptr %data, i64 %offset
  %key_at = getelementptr i8, ptr %key, i64 %offset
  %words = load <32 x i32>, ptr %data_at, align 1
  %keys = load <32 x i32>, ptr %key_at, align 1
  %keyed = add <32 x i32> %words, %keys
  %pairs = bitcast <32 x i32> %keyed to <16 x i64>
  %even = and <16 x i64> %pairs, splat (i64 4294967295)
  %odd = lshr <16 x i64> %pairs, splat (i64 32)
  %products = mul <16 x i64> %even, %odd
  %added = add <16 x i64> %totals, %products
  %further = add i64 %offset, 128
  %is_inside = icmp ult i64 %further, {PAGE}
  br i1 %is_inside, label %line, label %store
store:
  %sum = call i64 @llvm.vector.reduce.add.v16i64(<16 x i64> %added)
  %place = getelementptr i64, ptr %sums, i64 %number
  store i64 %sum, ptr %place
  %next = add i64 %number, 1
  br label %more
done:
  ret void
}}
"""


@cache
def _native() -> tuple[Any, Any]:
    signature = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_char_p, ctypes.c_int64)
    return signature(cpu.openmp()["parallel"]), cpu.link(llvm.JITLibraryBuilder().add_ir(_CODE), "checksums")


class Checksums:
    """Of the pages at these addresses, as they are now. They must still be there whenever it is asked."""

    def __init__(self, pages: array[int]) -> None:
        self._pages = pages
        self._expected = self._compute()

    def are_written(self) -> bool:
        return self._compute() != self._expected

    def _compute(self) -> bytearray:
        (parallel, library), (pages, count) = _native(), self._pages.buffer_info()
        sums, key = bytearray(8 * count), ctypes.cast(ctypes.c_char_p(_KEY), ctypes.c_void_p).value
        job = struct.pack("4Q", count, key, pages, ctypes.addressof(ctypes.c_char.from_buffer(sums)))
        parallel(library["checksums"], job, min(torch.get_num_threads(), 1 + count // _LEAST_SHARE))
        return sums
