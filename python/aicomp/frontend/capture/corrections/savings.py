"""Work that Dynamo does only for its debugging logs, or for a case that is not at hand."""

from typing import Any

import torch
from torch._dynamo import source, symbolic_convert
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch._guards import GuardsSet

from aicomp.frontend.capture.corrections.work import corrects, is_whole_call


@corrects(GuardsSet, "add")
def _add_guard(dynamos: Any, guards: Any, guard: Any, **options: Any) -> None:
    """Dynamo's own stack is hundreds of frames deep."""
    dynamos(guards, guard, **options | {"collect_debug_stack": False})


@corrects(source.TensorPropertySource, "reconstruct")
def _fetch_size(dynamos: Any, origin: Any, code: Any) -> None:
    """Dynamo's bytecode switches tracing off around `size()`, which a call that is one graph never has on."""
    if not is_whole_call():
        dynamos(origin, code)
        return
    code(origin.base)
    code.load_method(origin.prop.method_name())
    code.extend_output(arguments := [] if origin.idx is None else [code.create_load_const(origin.idx)])
    code.call_method(len(arguments))


@corrects(symbolic_convert, "get_funcname", may_be_missing=True)
def _qualified_name(_dynamos: Any, _file: str, _line: int) -> None:
    """It would tokenise each file of the model."""


@corrects(InstructionTranslator, "_throw_if_in_functorch", may_be_missing=True)
def _refuse_transforms(dynamos: Any, tx: Any) -> None:
    """It would first import every backend, and AOTAutograd with them."""
    if torch._C._functorch.peek_interpreter_stack() is not None:
        dynamos(tx)
