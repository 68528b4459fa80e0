"""From a functional graph of ATen operators to the graph dialect."""

from aicomp.importer.checks import may_fail
from aicomp.importer.convert import import_graph, why_unsupported
from aicomp.importer.decompose import decompositions
from aicomp.importer.registry import has_kernels

__all__ = ["decompositions", "has_kernels", "import_graph", "may_fail", "why_unsupported"]
