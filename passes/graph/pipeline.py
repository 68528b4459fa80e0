"""The runs of graph passes that every target uses."""

from aicomp.passes.graph.decompose import decompose
from aicomp.passes.graph.fold_output_views import fold_output_views
from aicomp.passes.graph.graph_cse import graph_cse
from aicomp.passes.graph.graph_dce import graph_dce
from aicomp.passes.graph.hoist_elementwise import hoist_elementwise
from aicomp.passes.graph.remove_empty import remove_empty
from aicomp.passes.graph.simplify import simplify
from aicomp.passes.quantize.factor_out_scales import factor_out_scales
from aicomp.passes.quantize.find_quantized import find_quantized
from aicomp.passes.quantize.quantize_activations import quantize_activations
from aicomp.passes.quantize.quantize_weights import quantize_weights

CLEAN_UP = [graph_dce, remove_empty, simplify, graph_cse]
QUANTIZE = [find_quantized, quantize_activations, quantize_weights, factor_out_scales]
BEFORE_FUSION = [*QUANTIZE, decompose, *CLEAN_UP, hoist_elementwise, simplify, graph_cse, graph_dce, fold_output_views]
