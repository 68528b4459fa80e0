"""What a correction can ask of the frame that is being traced, or do about it.

`expected` and `distinct` are guards of our own. Dynamo's dispatch runs them as Python, and `translate` turns them into
steps like any other.
"""

import sysconfig
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any, NoReturn, cast

from torch._dynamo import exc, guards, source, symbolic_convert, variables
from torch._dynamo.guards import install_guard
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch._dynamo.variables.base import AttributeMutationExisting, ValueMutationExisting

from aicomp.frontend import private
from aicomp.frontend.guards import STEPS, all_differ

# The class of all sets. Its name and its module depend on PyTorch's version.
SetVariable = getattr(getattr(variables, "sets", None), "BaseSetVariable", cast(Any, symbolic_convert).SetVariable)
_OURS_AND_PYTORCHS = (f"{Path(__file__).parent}/", private.FOLDER)
_STANDARD = sysconfig.get_path("stdlib")


def current_tracer() -> Any:
    """None if a backend was given a graph that is not Dynamo's."""
    try:
        return InstructionTranslator.current_tx()
    except AttributeError:
        return None


def leave_to_python(what: str) -> NoReturn:
    exc.unimplemented(gb_type="aicomp", context="", explanation=f"Python runs {what}", hints=[])


def expected(builder: Any, guard: Any, kind: str, key: Any) -> None:
    """That a step from the guard's source gives what it does now."""
    code, names = STEPS[kind].format(guard.name, repr(key)), guards._get_closure_vars()
    _require(builder, f"{code} == ___expected", names | {"___expected": eval(code, names | builder.scope)})


def distinct(builder: Any, guard: Any, others: Sequence[Any]) -> None:
    """That no two of these sources give the same object."""
    _require(builder, all_differ([guard.name, *(other.name for other in others)]), guards._get_closure_vars())


def _require(builder: Any, condition: str, names: dict[str, Any]) -> None:
    builder.add_python_lambda_leaf_guard_to_root([condition], [condition], names)


def expect(origin: Any, kind: str, key: Any = None) -> None:
    if origin is not None and can_guard(origin):
        known = vars(current_tracer().output).setdefault("aicomp_expected", set())
        if (origin, kind, key) not in known:
            known.add((origin, kind, key))
            install_guard(origin.make_guard(partial(expected, kind=kind, key=key)))


def can_guard(origin: Any) -> bool:
    while hasattr(origin, "base") and not isinstance(origin, source.SkipGuardSource):
        origin = origin.base
    return isinstance(origin, source.LocalSource | source.GlobalSource)


def is_library(tx: Any) -> bool:
    """Whether the code being traced is Python's, PyTorch's or our own."""
    return is_library_file(tx.f_code.co_filename)


def is_library_file(file: str) -> bool:
    is_standard = file.startswith(_STANDARD) and "site-packages" not in file
    return bool(is_standard or file.startswith((*_OURS_AND_PYTORCHS, "<frozen")))


def was_there_before(variable: Any) -> bool:
    return isinstance(variable.mutation_type, AttributeMutationExisting | ValueMutationExisting)


def changed_objects(tx: Any) -> list[int]:
    """The identities of the variables for objects that were there before the frame, and that it has changed so far."""
    return [id(variable) for variable in tx.output.side_effects._get_modified_vars() if was_there_before(variable)]
