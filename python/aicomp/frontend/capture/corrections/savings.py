"""Work that Dynamo does only for its debugging logs, or for a case that is not at hand."""

from typing import Any

import torch
from torch._dynamo import symbolic_convert
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch._guards import GuardsSet

from aicomp.frontend.capture.corrections.work import corrects


@corrects(GuardsSet, "add")
def _add_guard(dynamos: Any, guards: Any, guard: Any, **options: Any) -> None:
    """Dynamo's own stack is hundreds of frames deep."""
    dynamos(guards, guard, **options | {"collect_debug_stack": False})


@corrects(symbolic_convert, "get_funcname", may_be_missing=True)
def _qualified_name(_dynamos: Any, _file: str, _line: int) -> None:
    """It would tokenise each file of the model."""


@corrects(InstructionTranslator, "_throw_if_in_functorch", may_be_missing=True)
def _refuse_transforms(dynamos: Any, tx: Any) -> None:
    """It would first import every backend, and AOTAutograd with them."""
    if torch._C._functorch.peek_interpreter_stack() is not None:
        dynamos(tx)
