"""The runs of graph passes that every target uses."""

from aicomp.passes.graph.decompose import decompose
from aicomp.passes.graph.fold_output_views import fold_output_views
from aicomp.passes.graph.graph_cse import graph_cse
from aicomp.passes.graph.graph_dce import graph_dce
from aicomp.passes.graph.hoist_elementwise import hoist_elementwise
from aicomp.passes.graph.remove_empty import remove_empty
from aicomp.passes.graph.simplify import simplify

CLEAN_UP = [graph_dce, remove_empty, simplify, graph_cse]
BEFORE_FUSION = [decompose, *CLEAN_UP, hoist_elementwise, simplify, graph_cse, graph_dce, fold_output_views]
