"""Keeps the masked weights of a pruned model out of the compiled code's results, so that they can be prepared."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import fx

from aicomp.frontend.capture import fakes
from aicomp.frontend.capture.partition import owner
from aicomp.frontend.capture.recorder import BOOKKEEPING
from aicomp.frontend.capture.retrace import Traced
from aicomp.frontend.pruning import Masking


def return_masked_weights_apart(traced: Traced, weights: Sequence[int]) -> None:
    steady = {traced.inputs[position] for position in weights if position not in traced.written}
    graph, output = traced.graph, traced.graph.output_node()
    for node in output.all_input_nodes if not traced.written else ():
        operands: Any = node.args
        is_product = node.target is torch.ops.aten.mul.Tensor and all(isinstance(it, fx.Node) for it in operands)
        is_used = len(node.users) > 1 and not any(it is not node and owner(it) is node for it in output.all_input_nodes)
        if is_product and steady.issuperset(operands) and is_used:
            with graph.inserting_before(output):
                apart = fakes.new_node(graph, "call_function", Masking(), operands, {}, f"{node.name}_apart")
            apart.meta = node.meta | {"host": BOOKKEEPING}
            output.replace_input_with(node, apart)
