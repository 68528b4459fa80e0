"""What saved code needs of the processor that loads it."""

from typing import Any

import llvmlite.binding as llvm

from aicomp.runtime.saved_file import this_system
from aicomp.target import CpuTarget

_V2 = ["sse3", "ssse3", "sse4.1", "sse4.2", "popcnt"]
_V3 = [*_V2, "avx", "avx2", "bmi", "bmi2", "f16c", "fma", "lzcnt", "movbe"]
_V4 = [*_V3, *[f"avx512{part}" for part in ("f", "bw", "cd", "dq", "vl")]]
_LEVELS = {"x86-64": [], "x86-64-v2": _V2, "x86-64-v3": _V3, "x86-64-v4": _V4}
# Only system code and cryptography use these, and hosts that are otherwise alike differ in them. All others count.
_NEVER_USED = """aes cldemote clflushopt clwb clzero enqcmd fsgsbase hreset invpcid kl lwp movdir64b movdiri mwaitx
    pconfig pku ptwrite rdpid rdpru rdrnd rdseed rtm serialize sgx sha sha2 sha512 shstk sm3 sm4 tsxldtrk uintr usermsr
    vaes waitpkg wbnoinvd widekl xsavec xsaveopt xsaves""".split()


def requirements(target: CpuTarget) -> dict[str, Any]:
    """Only a host can tell a processor's features, so code for another one than this needs one of that name."""
    added = [feature[1:] for feature in target.features.split(",") if feature.startswith("+")]
    features = None
    if target.processor in _LEVELS:
        features = [*_LEVELS[target.processor], *added]
    elif target.processor == llvm.get_host_cpu_name():
        present = [feature for feature, is_present in llvm.get_host_cpu_features().items() if is_present]
        features = [feature for feature in dict.fromkeys([*present, *added]) if feature not in _NEVER_USED] or None
    system = this_system() if target.runs_here else f"{target.triple.partition('-')[0]} Linux"
    return {"system": system, "name": target.processor, "features": features}
