"""Rewrites Dynamo's guards as our own, and adds those that it leaves out: hooks, and the methods that it inlined."""

import contextlib
import enum
import inspect
import re
import sys
import types
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import nn

from aicomp.frontend import fake_quantisers, private
from aicomp.frontend.capture.corrections.tracing import is_library_file
from aicomp.frontend.capture.dynamo import Captured
from aicomp.frontend.capture.steps import NotReachedError, Steps, UncheckedError, UnguardableError, kinds_of
from aicomp.frontend.fingerprints import ATOMS, Describer
from aicomp.frontend.guards import Fact, Guards, Result, all_differ
from aicomp.frontend.witnesses import is_mutable

# The settings of `private.global_settings` and `private.active_transform` cover these.
_GLOBAL_GUARDS = {
    *("SHAPE_ENV", "GRAD_MODE", "DETERMINISTIC_ALGORITHMS", "DEFAULT_DEVICE", "GLOBAL_STATE", "TORCH_FUNCTION_STATE"),
    *("AUTOGRAD_SAVED_TENSORS_HOOKS", "FSDP_TRAINING_STATE", "DUAL_LEVEL", "FUNCTORCH_STACK_MATCH"),
    "NO_TANGENT_MATCH",
    "FX_ANNOTATION",  # It only labels the graph's nodes.
}
_VALUE_GUARDS = {
    *("CONSTANT_MATCH", "EQUALS_MATCH", "BOOL_MATCH", "NONE_MATCH", "ID_MATCH", "NN_MODULE", "FUNCTION_MATCH"),
    *("CLASS_MATCH", "MODULE_MATCH", "BUILTIN_MATCH"),
}
# For a guard on something derived from its source: the step, and the guard's argument that is the key.
_STEP_GUARDS = {
    "HASATTR": ("has attribute", "attr"),
    "NOT_PRESENT_IN_GENERIC_DICT": ("overrides", "attr"),
    "EMPTY_NN_MODULE_HOOKS_DICT": ("length", None),
    **dict.fromkeys(["MAPPING_KEYS_CHECK", "ORDERED_DICT_KEYS_MATCH", "ORDERED_DICT_ORDER_MATCH"], ("keys", None)),
    **dict.fromkeys(["DICT_CONTAINS", "DICT_NOT_CONTAINS", "SET_CONTAINS", "SET_NOT_CONTAINS"], ("contains", "key")),
    **dict.fromkeys(["NOT_NONE_MATCH", "WEAKREF_ALIVE"], ("is not None", None)),
}
# Dynamo decides how to call or test an object from these, without tracing them.
_PROTOCOL = (
    "__call__",
    "_call_impl",
    "forward",
    "__getattr__",
    "__getattribute__",
    "__setattr__",
    "__bool__",
    "__len__",
)
_NOT_THE_USERS = ("<string>", str(Path(__file__).parent) + "/")  # Besides the libraries.


class Translator:
    """Builds the guards for a captured call. It must run before anything changes the model or the arguments."""

    def __init__(self, captured: Captured, frame: Sequence[Any]) -> None:
        self._captured, self.steps = captured, Steps(captured.scope, frame)
        self._step, self._values = self.steps.add, self.steps.values
        self._facts: dict[Fact, None] = {}
        self._tensors: dict[int, tuple[Any, Any]] = {}  # The sizes and strides that each was traced with.
        self._distinct: list[str] = []  # Conditions that steps give different objects.
        self._classes: set[type] = set()
        self._functions: set[int] = set()
        self._traced = {id(code): code for code in captured.output.traced_code}
        self.is_portable = True

    def add_guards(self) -> None:
        if None in private.default_devices():
            raise UnguardableError("a torch function mode is active")
        # The arguments come first, since they are the likeliest to differ.
        pending = sorted(self._captured.output.guards, key=lambda guard: not guard.name.startswith("L['args']"))
        while pending:  # Globals that no module holds are found through functions, which other guards lead to.
            waiting = [guard for guard in pending if not self._try_guard(guard)]
            if len(waiting) == len(pending):
                self.steps.hold_by_reference(waiting[0].originating_source)
            pending = waiting
        hooks = self._step("module", None, nn.Module.__module__)
        for table in private.HOOK_TABLES:
            self._expect(self._step("length", self._step("attribute", hooks, f"_global{table}")))
        names = {name for code in self._traced.values() for name in code.co_names}
        tensor_class = self._step("attribute", self._step("module", None, "torch"), "Tensor")
        for node in self._captured.graph.graph.find_nodes(op="call_method") if self._captured.graph else ():
            self._expect_method(self._step("defines", tensor_class, node.target))
        if "get_fastpath_enabled" in names:
            attention = self._step("module", None, torch.backends.mha.__name__)
            self._expect(self._step("attribute", attention, "_is_fastpath_enabled"))
        if "get_num_threads" in names:
            self.add_setting(torch.get_num_threads)
        quantisers = fake_quantisers.classes(fake_quantisers.PLAIN)
        for step in [step for step, value in enumerate(self._values) if isinstance(value, quantisers)]:
            fake_quantisers.switches(self._values[step])  # It may have to settle first.
            self._expect(self._step("switches", step))
        for step in self._tensors:
            if "storage_offset" in names:
                self._expect(self._step("offset", step))
            if "requires_grad" in names:
                self._expect(self._step("attribute", step, "requires_grad"))

    def add_setting(self, function: Callable[[], object]) -> None:
        """The code depends on what this function gives."""
        module = self._step("module", None, function.__module__)
        self._expect(self._step("call", self._step("attribute", module, function.__name__)))

    @property
    def is_in_eval_mode(self) -> bool:
        """Whether the call used modules that have parameters, and none of them was training."""
        modes = {value.training for value in self._values if isinstance(value, nn.Module) and value._parameters}
        return modes == {False}

    def finish(self) -> Guards:
        """Comes after compiling, which may fix a symbolic size or put conditions on it."""
        conditions = (*self._conditions(), *self._distinct)
        for step, (sizes, strides) in self._tensors.items():
            self._facts[Fact(step, "tensor", (_freedom(sizes), _freedom(strides)))] = None
        for step in self.steps.identities:
            self._expect(step, "identity")
        constants = Describer()
        constants.describe(self._captured.bytecode.co_consts)
        self.is_portable &= not constants.opaque
        self.is_portable &= self.steps.is_portable and self._covers_traced_code()
        facts, describer = tuple(sorted(self._facts, key=lambda fact: fact.step)), Describer()
        expected = tuple(fact.observe(self._values[fact.step], describer) for fact in facts)
        self.is_portable &= not describer.opaque
        settings = private.global_settings()
        return Guards(settings, tuple(self.steps.numbers), facts, expected, conditions, tuple(describer.opaque))

    def _expect(self, step: int, kind: str = "value") -> None:
        self._facts[Fact(step, kind)] = None
        if kind == "value" and isinstance(self._values[step], type):
            self._expect_methods(step)
        elif kind == "value" and isinstance(self._values[step], types.FunctionType):
            self._expect_function(step)

    def _try_guard(self, guard: Any) -> bool:
        name = guard.create_fn_name()
        try:
            if name not in _GLOBAL_GUARDS:
                self._guard(name, guard.originating_source, getattr(guard.create_fn, "keywords", {}))
        except NotReachedError:
            return False
        except UncheckedError:
            pass
        return True

    def _guard(self, name: str, source: Any, arguments: dict[str, Any]) -> None:
        if name == "HASATTR" and "attr" not in arguments:  # Before PyTorch 2.13 the source is the attribute itself.
            source = source.base if "NNModuleSource" in kinds_of(source) else source
            source, arguments = source.base, {"attr": source.member}
        step = self.steps.of_source(source)
        value = self._values[step]
        if name == "CLOSURE_MATCH" and isinstance(value, types.FunctionType):
            self._expect_function(step)
        elif name == "ID_MATCH" and _is_traced_object(value):
            self._expect(step, "identity")
            self._expect(self._step("type", step))
        elif name in _VALUE_GUARDS or name == "CLOSURE_MATCH":
            self._expect(step)
        elif name in _STEP_GUARDS:
            kind, argument = _STEP_GUARDS[name]
            self._expect(self._step(kind, step, arguments[argument] if argument else None))
        elif name == "expected":
            self._expect(self._step(arguments["kind"], step, arguments["key"]))
        elif name == "distinct":
            others = map(self.steps.of_source, arguments["others"])
            self._distinct.append(all_differ([f"v{number}" for number in (step, *others)]))
        elif name == "DUPLICATE_INPUT":
            self._expect(self._step("is", step, Result(self.steps.of_source(arguments["source_b"]))))
        elif name == "TENSOR_MATCH" and type(value) is float:
            self._expect(self._step("type", step))
        elif name == "TENSOR_MATCH":
            self._expect_tensor(step, self._captured.output.input_source_to_sizes_strides.get(source))
        elif name in ("TYPE_MATCH", "SEQUENCE_LENGTH", "DICT_KEYS_MATCH", "DICT_VERSION"):
            self._expect(self._step("type", step))
            if name != "TYPE_MATCH":
                self._expect(self._step("length", step))
            if name == "DICT_KEYS_MATCH" and value and value is not torch.utils._pytree.SUPPORTED_NODES:
                self._expect(self._step("keys", step))
            if isinstance(value, nn.Module):
                for table in private.HOOK_TABLES:
                    self._expect(self._step("length", self._step("attribute", step, table)))
        else:
            raise UnguardableError(f"it needs a {name} guard")

    def _expect_tensor(self, step: int, layout: dict[str, Any] | None) -> None:
        tensor = self._values[step]
        if not private.is_plain(tensor):
            raise UnguardableError(f"it takes a {type(tensor).__name__} that is not dense, plain memory")
        sizes, strides = (layout["size"], layout["stride"]) if layout else (tensor.shape, tensor.stride())
        self._tensors[step] = sizes, strides

    def _expect_function(self, step: int) -> None:
        self._expect(self._step("attribute", step, "__code__"))
        self._expect(self._step("attribute", step, "__globals__"), "identity")
        function = self._values[step]
        if id(function) not in self._functions:
            self._functions.add(id(function))
            self._expect_wrapped(step)
        if getattr(function, "_dynamo_marked_constant", False):
            # Dynamo called it once and kept the result, which may differ in another process.
            if inspect.signature(function).parameters or type(function()) not in ATOMS:
                self.is_portable = False
            else:
                self._expect(self._step("constant", step))

    def _expect_wrapped(self, step: int) -> None:
        """The traced functions in a function's closure, as a decorator keeps them."""
        for position, cell in enumerate(self._values[step].__closure__ or ()):
            with contextlib.suppress(ValueError):  # The cell is empty.
                if isinstance(cell.cell_contents, types.FunctionType) and self._was_traced(cell.cell_contents):
                    cell_step = self._step("item", self._step("attribute", step, "__closure__"), position)
                    self._expect_function(self._step("attribute", cell_step, "cell_contents"))

    def _expect_methods(self, step: int) -> None:
        """The methods that were traced, and that nothing has come to override them."""
        kind = self._values[step]
        if kind in self._classes or not is_mutable(kind):
            return
        self._classes.add(kind)
        bases = [base for base in kind.__mro__ if is_mutable(base)]
        names = {name for base in bases for name, item in vars(base).items() if self._was_traced(item)}
        if not names and kind.__module__.partition(".")[0] in ("torch", *sys.stdlib_module_names):
            return
        order = self._step("attribute", step, "__mro__")
        self._expect(self._step("length", order))
        for base in bases:
            self._facts[Fact(base_step := self._step("item", order, kind.__mro__.index(base)), "value")] = None
            base_step = self.steps.find(base) or base_step
            for name in sorted(names.union(_PROTOCOL)):
                self._expect_method(self._step("defines", base_step, name))

    def _expect_method(self, step: int) -> None:
        item = self._values[step]
        if isinstance(item, types.FunctionType):
            self._expect_function(step)
        else:
            self._facts[Fact(step if item is None else self._step("type", step), "value")] = None
            if inner := _inner_function(item):
                self._expect_method(self._step("attribute", step, inner))

    def _was_traced(self, item: Any) -> bool:
        if inner := _inner_function(item):
            return self._was_traced(getattr(item, inner))
        return isinstance(item, types.FunctionType) and id(item.__code__) in self._traced

    def _covers_traced_code(self) -> bool:
        """Whether an edit to any code that was traced would fail the guards."""
        covered = set(_with_nested(self._values[fact.step] for fact in self._facts))
        return all(
            key in covered or is_library_file(code.co_filename) or code.co_filename.startswith(_NOT_THE_USERS)
            for key, code in self._traced.items()
        )

    def _conditions(self) -> tuple[str, ...]:
        shapes, sources = self._captured.output.shape_env, []
        if not shapes.var_to_range:
            return ()

        def mention(source: Any) -> str:
            sources.append(source)
            return f"source{len(sources) - 1}"

        (code,) = shapes.produce_guards_verbose(
            [item.fake for item in shapes.tracked_fakes],
            [item.source for item in shapes.tracked_fakes],
            input_contexts=[item.symbolic_context for item in shapes.tracked_fakes],
            source_ref=mention,
            ignore_static=True,
            langs=("python",),
        )
        conditions = []
        for condition in code.exprs:
            if number := re.fullmatch(r"not math.isnan\(source(\d+)\)", condition):
                source = sources[int(number[1])]
                if kinds_of(source)[0] == "CallMethodItemSource" and kinds_of(source.base)[0] != "FloatTensorSource":
                    continue  # Dynamo gives a symbol to each tensor of one number, even if nothing reads it.
                condition = f"math.isfinite(source{number[1]})"  # SymPy takes `x - x` for 0.
            conditions.append(
                re.sub(r"source(\d+)", lambda it: f"v{self.steps.locate(sources[int(it[1])])}", condition)
            )
        return tuple(dict.fromkeys(conditions))


def _freedom(numbers: Iterable[Any]) -> tuple[bool, ...]:
    return tuple(isinstance(number, torch.SymInt) and not number.node.expr.is_number for number in numbers)


def _is_traced_object(value: Any) -> bool:
    """Whether Dynamo guards whatever it reads of this object, so that only its class and identity are left."""
    kind = type(value)
    if kind in (dict, list) or isinstance(value, nn.Module):
        return True
    is_foreign = kind.__module__.partition(".")[0] not in ("torch", *sys.stdlib_module_names)
    return is_foreign and all(map(is_mutable, kind.__mro__[:-1])) and not isinstance(value, enum.Enum)


def _inner_function(item: Any) -> str | None:
    """The attribute of a descriptor that holds its function."""
    if isinstance(item, property):
        return "fget"
    return "__func__" if isinstance(item, staticmethod | classmethod) else None


def _with_nested(values: Iterable[Any]) -> Iterator[int]:
    for value in values:
        if isinstance(value, types.CodeType):
            yield id(value)
            yield from _with_nested(value.co_consts)
