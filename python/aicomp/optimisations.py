"""What can be switched off by name, with `disable=` or `aicomp-opt --disable`. Results stay right without any."""

from collections.abc import Iterable

from aicomp.errors import CompileError

OPTIMISATIONS = {
    "simplify": "removing no-ops, and merging views and constants",
    "graph-cse": "computing equal ops once",
    "hoist-elementwise": "moving elementwise ops above views",
    "fold-output-views": "writing a viewed result in place",
    "split-prepare": "computing ahead what depends only on weights: packing, batch-norm folding",
    "winograd": "Winograd's algorithm for convolutions, where the options allow it",
    "flatten-pixels": "indirect convolution and im2col",
    "skip-zeros": "multiplying by just the blocks of a pruned weight that are not zero",
    "skip-masked": "leaving out the keys that causal attention hides",
    "fuse-elementwise": "inlining maps and views into their consumers",
    "epilogues": "applying elementwise ops to a reduction's registers",
    "duplicate-producers": "recomputing a cheap map for each of its consumers",
    "dot-products": "the instructions that multiply pairs of bfloat16s, or four bytes, at once",
    "split-reductions": "cutting long reductions into chunks",
    "fuse-reductions": "kernels of several stages, whose intermediates stay in the cache",
    "share-tasks": "threads working on one task together when a symbolic kernel has few rows",
    "merge-siblings": "one launch for kernels that share an input",
    "propagate-layouts": "choosing layouts over the whole graph",
    "blocked-layouts": "blocked channels and packed panels",
    "joint": "asking the tiler's cost model, as against fusing and laying out by rule and tiling afterwards",
    "prefetch": "fetching a contraction's next weights during its arithmetic",
    "update-in-place": "writing a result over an intermediate that is no longer needed, or the input that it replaces",
    "share-memory": "reusing the workspace",
    "elide-barriers": "running independent kernels side by side",
    "parallel-llvm": "making the machine code of a large model on several cores",
}


def may_use_winograd(graph: str, disable: Iterable[str]) -> bool:
    """Whether the code for a graph may have to leave a call to code without that algorithm."""
    return "aicomp.winograd" in graph and "graph.conv" in graph and "winograd" not in disable


def check_names(names: Iterable[str]) -> None:
    if unknown := sorted(set(names) - OPTIMISATIONS.keys()):
        raise CompileError(f"cannot disable {', '.join(map(repr, unknown))}: the names are {', '.join(OPTIMISATIONS)}")
