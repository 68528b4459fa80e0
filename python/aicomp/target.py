"""The facts about the hardware that the passes decide by."""

import os
from dataclasses import dataclass
from enum import Enum
from functools import cache
from pathlib import Path

from aicomp.dtypes import DType
from aicomp.errors import CompileError

KIB = 1024
PACKING_LIMIT = 1 << 30  # Bytes of weights past which matrices are never held twice.


class DotProduct(Enum):
    """An instruction that multiplies the fields of two words, which have these types, and adds the products up."""

    BFLOAT16 = (DType.bfloat16, DType.bfloat16)  # AVX-512 BF16.
    MIXED_BYTES = (DType.uint8, DType.int8)  # VNNI.
    SIGNED_BYTES = (DType.int8, DType.int8)  # NEON's `sdot`.
    INT16 = (DType.int16, DType.int16)  # x86's `pmaddwd`.


@dataclass(frozen=True)
class CpuTarget:
    triple: str
    processor: str  # LLVM's name for it.
    features: str  # LLVM's list, beyond those that the name implies.
    vector_bytes: int
    registers: int
    l2_bytes: int
    threads: int  # How many to plan for. The code runs on any number.
    name: str
    dot_products: tuple[DotProduct, ...]

    @property
    def runs_here(self) -> bool:
        """Whether this host is sure to have every instruction that the code may use."""
        host = _host(1)
        levels = [level for level in ("x86-64", "x86-64-v3", "x86-64-v4") if PROCESSORS[level][0] <= host.vector_bytes]
        return self.processor in (host.processor, *([] if host.is_arm else levels))

    @property
    def is_arm(self) -> bool:
        return self.triple.startswith(("aarch64", "arm64"))


@dataclass(frozen=True)
class CudaTarget:
    chip: str  # As in "sm_90a".
    threads: int = 132  # Streaming multiprocessors.
    tf32: tuple[str, ...] = ()  # Which of "conv" and "matmul" may round float32 factors to TF32.

    @property
    def name(self) -> str:
        return f"cuda:{self.chip}"

    @property
    def capability(self) -> int:
        return int(self.chip.removeprefix("sm_").removesuffix("a"))

    @property
    def shared_bytes(self) -> int:
        """The most shared memory that a block may have."""
        return {80: 163, 87: 163, 90: 227, 100: 227}.get(self.capability, 99) * KIB


Target = CpuTarget | CudaTarget

# Vector bytes, vector registers, and the L2 cache of the smallest common processor of each family.
_AVX512, _AVX2 = (64, 32, 1024 * KIB), (32, 16, 512 * KIB)
_SSE, _NEON = (16, 16, 256 * KIB), (16, 32, 1024 * KIB)
_FAMILIES = {
    _AVX512: "x86-64-v4 skylake-avx512 cascadelake cooperlake icelake-client icelake-server tigerlake rocketlake "
    "sapphirerapids emeraldrapids graniterapids znver4 znver5",
    _AVX2: "x86-64-v3 haswell broadwell skylake alderlake raptorlake meteorlake arrowlake lunarlake sierraforest "
    "znver1 znver2 znver3",
    _SSE: "x86-64 x86-64-v2 nehalem westmere sandybridge ivybridge",
    _NEON: "cortex-a72 cortex-a76 cortex-a78 neoverse-n1 neoverse-n2 neoverse-v1 neoverse-v2 ampere1 "
    "apple-m1 apple-m2 apple-m3 apple-m4",
}
PROCESSORS = {name: family for family, names in _FAMILIES.items() for name in names.split()}
# The LLVM features that give each dot product, and the processors that have one of them.
_DOT_PRODUCTS = {
    DotProduct.BFLOAT16: ("avx512bf16", "cooperlake sapphirerapids emeraldrapids graniterapids znver4 znver5"),
    DotProduct.MIXED_BYTES: (
        "avx512vnni avxvnni",
        "cascadelake cooperlake icelake-client icelake-server tigerlake rocketlake sapphirerapids emeraldrapids "
        "graniterapids znver4 znver5 alderlake raptorlake meteorlake arrowlake lunarlake sierraforest",
    ),
    DotProduct.SIGNED_BYTES: ("dotprod", _FAMILIES[_NEON].removeprefix("cortex-a72")),
    DotProduct.INT16: ("sse2", " ".join(_FAMILIES[family] for family in (_AVX512, _AVX2, _SSE))),
}
# The tiles of each family in the host's own instructions, so that any host can check their results.
EMULATED = {"host-avx512": _AVX512, "host-avx2": _AVX2, "host-neon": _NEON}
CHIPS = ("sm_80", "sm_86", "sm_87", "sm_89", "sm_90", "sm_90a", "sm_100", "sm_120")


def parse_target(name: str, threads: int | None = None) -> Target:
    """`cpu` (this host), `cpu:<LLVM processor>`, `cuda` or `cuda:<chip>`. A target's `repr` holds all its facts."""
    device, _, model = name.partition(":")
    if device == "cuda" and model in (*CHIPS, ""):
        return CudaTarget(model or "sm_90a", threads or CudaTarget.threads)
    threads = threads or os.cpu_count() or 1
    if name == "cpu":
        return _host(threads)
    if device == "cpu" and model in EMULATED:
        host = _host(threads)
        dots = host.dot_products if EMULATED[model][0] <= host.vector_bytes else ()
        return CpuTarget(host.triple, host.processor, host.features, *EMULATED[model], threads, name, dots)
    if device == "cpu" and model in PROCESSORS:
        triple = f"{'aarch64' if PROCESSORS[model] == _NEON else 'x86_64'}-unknown-linux-gnu"
        dots = tuple(dot for dot, (_, processors) in _DOT_PRODUCTS.items() if model in processors.split())
        return CpuTarget(triple, model, "", *PROCESSORS[model], threads, name, dots)
    raise CompileError(
        f"unknown target {name!r}: use 'cpu', 'cuda', 'cpu:' with one of {', '.join(PROCESSORS)}, "
        f"or 'cuda:' with one of {', '.join(CHIPS)}"
    )


@cache
def _host(threads: int) -> CpuTarget:
    import llvmlite.binding as llvm

    triple, features = llvm.get_process_triple(), llvm.get_host_cpu_features()
    if triple.startswith("x86_64"):
        family = _AVX512 if features.get("avx512bw") else _AVX2 if features.get("avx2") else _SSE
    else:
        family = _NEON
    vector_bytes, registers, l2_bytes = family
    processor, l2_file = llvm.get_host_cpu_name(), Path("/sys/devices/system/cpu/cpu0/cache/index2/size")
    if l2_file.exists():
        l2_bytes = int(l2_file.read_text(encoding="ascii").strip().removesuffix("K")) * KIB
    dots = tuple(dot for dot, (names, _) in _DOT_PRODUCTS.items() if any(map(features.get, names.split())))
    return CpuTarget(triple, processor, features.flatten(), vector_bytes, registers, l2_bytes, threads, "cpu", dots)
