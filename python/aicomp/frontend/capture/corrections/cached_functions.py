"""Dynamo ignores `functools.cache`, which is right only if the function would give the same again."""

from typing import Any

from torch import Tensor
from torch._dynamo.variables import ConstantVariable, functions, tensor

from aicomp.frontend.capture.corrections.tracing import changed_objects, leave_to_python
from aicomp.frontend.capture.corrections.work import corrects

# In the names of the operators that give other numbers each time.
_DRAWING = ("rand", "normal", "uniform", "bernoulli", "dropout", "multinomial", "poisson", "exponential_", "empty")


@corrects(functions.WrapperUserFunctionVariable, "call_function")
def _call_cached(dynamos: Any, function: Any, tx: Any, args: Any, kwargs: Any) -> Any:
    if not hasattr(function.wrapper_obj, "cache_info") or function.wrapper_obj.__module__.startswith("torch."):
        return dynamos(function, tx, args, kwargs)
    graph, before = tx.output.graph, changed_objects(tx)
    known = set(graph.nodes)
    result = dynamos(function, tx, args, kwargs)
    nodes = [node for node in graph.nodes if node not in known]
    reads_tensors = any(
        isinstance(operand.meta.get("example_value"), Tensor) and (operand in known or operand.op == "placeholder")
        for node in nodes
        for operand in (node, *node.all_input_nodes)
    )
    is_random = any(word in str(node.target) for node in nodes for word in _DRAWING)
    if reads_tensors or is_random or changed_objects(tx) != before or _is_stale(function, args, kwargs, result):
        leave_to_python("a function that caches its results")
    return result


def _is_stale(function: Any, args: Any, kwargs: Any, result: Any) -> bool:
    """Whether the cache holds another constant than the function would give now."""
    args = [*function.self_args(), *args]
    if not all(isinstance(it.realize(), ConstantVariable) for it in (*args, *kwargs.values())):
        return False
    if not isinstance(result.realize(), ConstantVariable):
        return isinstance(result.realize(), tensor.SymNodeVariable)  # It has been seen to change.
    cached = function.wrapper_obj(*(it.value for it in args), **{name: it.value for name, it in kwargs.items()})
    return bool(cached != result.as_python_constant())
