"""Rewrites Dynamo's guards as our own, and adds those that it leaves out: hooks, and the methods that it inlined."""

import builtins
import enum
import inspect
import re
import sys
import sysconfig
import types
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import nn

from aicomp.frontend import private
from aicomp.frontend.capture.dynamo import Captured
from aicomp.frontend.fingerprints import ATOMS, Describer
from aicomp.frontend.guards import LOCALS, Fact, Guards, Held, Result, Step, take
from aicomp.frontend.witnesses import is_mutable

# The settings of `private.global_settings` and `private.active_transform` cover these.
_GLOBAL_GUARDS = {
    *("SHAPE_ENV", "GRAD_MODE", "DETERMINISTIC_ALGORITHMS", "DEFAULT_DEVICE", "GLOBAL_STATE", "TORCH_FUNCTION_STATE"),
    *("AUTOGRAD_SAVED_TENSORS_HOOKS", "FSDP_TRAINING_STATE", "DUAL_LEVEL", "FUNCTORCH_STACK_MATCH"),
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
    "MAPPING_KEYS_CHECK": ("keys", None),
    **dict.fromkeys(["DICT_CONTAINS", "DICT_NOT_CONTAINS", "SET_CONTAINS", "SET_NOT_CONTAINS"], ("contains", "key")),
    **dict.fromkeys(["NOT_NONE_MATCH", "WEAKREF_ALIVE"], ("is not None", None)),
}
_ATTRIBUTE_SOURCES = {
    "TypeDictSource": "__dict__",
    "TypeMROSource": "__mro__",
    "CodeSource": "__code__",
    "ClosureSource": "__closure__",
    "NamedTupleFieldsSource": "_fields",
}
_STEP_SOURCES = {
    "TypeSource": "type",
    "WeakRefCallSource": "call",
    "DataclassFieldsSource": "fields",
    "NumpyTensorSource": "from NumPy",
}
_INDEX_SOURCES = {
    "ConstDictKeySource": "key",
    "NonSerializableSetGetItemSource": "element",
    "ListGetItemSource": "list item",
    "DictSubclassGetItemSource": "dict item",
    "DictGetItemSource": "item",
    "GetItemSource": "item",
}
# Dynamo decides how to call an object from these, without tracing them.
_PROTOCOL = ("__call__", "_call_impl", "forward", "__getattr__", "__getattribute__", "__setattr__")
_LIBRARIES = (str(Path(torch.__file__).parent) + "/", "<frozen", "<string>", str(Path(__file__).parent) + "/")


class UnguardableError(Exception):
    """Dynamo relies on something that our guards cannot express."""


class _UncheckedError(Exception):
    """The value belongs to the standard library or to Dynamo itself."""


class _NotReachedError(Exception):
    """No step leads to this global yet."""


def _kinds(source: Any) -> list[str]:
    return [kind.__name__ for kind in type(source).__mro__]


def is_weight(source: Any) -> bool:
    """Whether a tensor is held by the model or by a global, in a place that a step can reach."""
    while hasattr(source, "base"):
        if {"NumpyTensorSource", "FloatTensorSource", "GradSource"}.intersection(_kinds(source)):
            return False
        source = source.base
    return getattr(source, "local_name", None) == "model" or "GlobalSource" in _kinds(source)


class Translator:
    """Builds the guards for a captured call. It must run before anything changes the model or the arguments."""

    def __init__(self, captured: Captured, frame: Sequence[Any]) -> None:
        self._captured, self._frame = captured, frame
        self._steps: dict[Step, int] = {}
        self._values: list[Any] = []
        self._facts: dict[Fact, None] = {}
        self._sources: dict[Any, int] = {}
        self._classes: set[type] = set()
        self._traced = {id(code): code for code in captured.output.traced_code}
        self.is_portable = True
        for name in LOCALS:
            self._step("local", None, name)

    def add_guards(self) -> None:
        if None in private.default_devices():
            raise UnguardableError("a torch function mode is active")
        # The arguments come first, since they are the likeliest to differ.
        pending = sorted(self._captured.output.guards, key=lambda guard: not guard.name.startswith("L['args']"))
        while pending:  # Globals that no module holds are found through functions, which other guards lead to.
            waiting = [guard for guard in pending if not self._try_guard(guard)]
            if len(waiting) == len(pending):
                self._hold_by_reference(waiting[0].originating_source)
            pending = waiting
        hooks = self._step("module", None, nn.Module.__module__)
        for table in private.HOOK_TABLES:
            self._expect(self._step("length", self._step("attribute", hooks, f"_global{table}")))
        names = {name for code in self._traced.values() for name in code.co_names}
        if "get_fastpath_enabled" in names:
            attention = self._step("module", None, torch.backends.mha.__name__)
            self._expect(self._step("attribute", attention, "_is_fastpath_enabled"))
        if "get_num_threads" in names:
            self.add_setting(torch.get_num_threads)
        for fact in [fact for fact in self._facts if fact.kind == "tensor"]:
            if "storage_offset" in names:
                self._expect(self._step("offset", fact.step))
            if "requires_grad" in names:
                self._expect(self._step("attribute", fact.step, "requires_grad"))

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
        conditions = self._conditions()
        constants = Describer()
        constants.describe(self._captured.bytecode.co_consts)
        self.is_portable &= not constants.opaque
        self.is_portable &= self._covers_traced_code()
        facts, describer = tuple(sorted(self._facts, key=lambda fact: fact.step)), Describer()
        expected = tuple(fact.observe(self._values[fact.step], describer) for fact in facts)
        self.is_portable &= not describer.opaque
        settings = private.global_settings()
        return Guards(settings, tuple(self._steps), facts, expected, conditions, tuple(describer.opaque))

    def locate(self, source: Any) -> int:
        """The step that gives a source's value."""
        try:
            return self._source(source)
        except _NotReachedError:
            self._hold_by_reference(source)
            return self._source(source)

    def locate_value(self, value: Any) -> int:
        """A step that gives this object."""
        found = self._find(value)
        if found is not None:
            return found
        self.is_portable &= isinstance(value, type | types.FunctionType)  # Those are stored by name.
        return self._step("object", None, Held(value))

    def _find(self, value: Any) -> int | None:
        if isinstance(value, types.ModuleType):
            return self._step("module", None, value.__name__)
        if value is vars(builtins):
            return self._step("attribute", self._step("module", None, "builtins"), "__dict__")
        step = next((step for step, known in enumerate(self._values) if known is value), None)
        if step is not None:
            self._expect(step, "identity")
        return step

    def _hold_by_reference(self, source: Any) -> None:
        while hasattr(source, "base"):
            source = source.base
        self._sources[source] = self.locate_value(self._captured.scope[source.global_name])

    def _step(self, kind: str, start: int | None, key: Any = None) -> int:
        step = Step(kind, start, key)
        if step not in self._steps:
            try:
                self._values.append(take(step, self._values, self._frame))
            except Exception as error:
                raise UnguardableError(f"{type(error).__name__} while reading a guarded value: {error}") from error
            self._steps[step] = len(self._steps)
        return self._steps[step]

    def _expect(self, step: int, kind: str = "value") -> None:
        self._facts[Fact(step, kind)] = None
        if kind == "value" and isinstance(self._values[step], type):
            self._expect_methods(step)
        elif kind == "value" and isinstance(self._values[step], types.FunctionType):
            self._expect_function(step)

    def _source(self, source: Any) -> int:
        if source not in self._sources:
            self._sources[source] = self._new_source(source, _kinds(source))
        return self._sources[source]

    def _new_source(self, source: Any, kinds: list[str]) -> int:
        kind = kinds[0]
        if kind == "LocalSource":
            return LOCALS.index(source.local_name)
        if kind == "ImportSource":
            return self._step("module", None, source.module_name.partition(".")[0])
        if kind in ("GlobalSource", "GlobalWeakRefSource"):
            value = self._captured.scope[source.global_name]
            if isinstance(value, types.ModuleType) and value.__name__.startswith("torch._dynamo"):
                raise _UncheckedError
            if (found := self._find(value() if kind == "GlobalWeakRefSource" else value)) is None:
                raise _NotReachedError() if kind == "GlobalSource" else UnguardableError("it holds a weak reference")
            return found
        if kind in ("SkipGuardSource", "TorchFunctionModeStackSource"):  # The settings have the default device.
            raise _UncheckedError
        if not hasattr(source, "base"):
            raise UnguardableError(f"it reads a {kind}")
        start = self._source(source.base)
        if "NNModuleSource" in kinds or kind == "FloatTensorSource":
            return start
        if kind == "CallMethodItemSource":
            return (
                start
                if type(self._values[start]) is float
                else self._step("call", self._step("attribute", start, "item"))
            )
        if "AttrSource" in kinds or kind in ("GradSource", *_ATTRIBUTE_SOURCES):
            return self._step("attribute", start, _ATTRIBUTE_SOURCES.get(kind) or source.member)
        if kind == "GenericAttrSource":
            return self._step("own attribute", start, source.member)
        if kind == "DefaultsSource":
            return self._step("item", self._step("attribute", start, source.field), source.idx_key)
        if kind == "TensorPropertySource":
            return self._step(source.prop.name.lower().removeprefix("storage_"), start, source.idx)
        if kind in _STEP_SOURCES:
            return self._step(_STEP_SOURCES[kind], start)
        if kind in _INDEX_SOURCES and not getattr(source, "index_is_slice", False):
            key = Result(self._source(source.index)) if "Source" in _kinds(source.index) else source.index
            return self._step(_INDEX_SOURCES[kind], start, key)
        raise UnguardableError(f"it reads a {kind}")

    def _try_guard(self, guard: Any) -> bool:
        name = guard.create_fn_name()
        try:
            if name not in _GLOBAL_GUARDS:
                self._guard(name, guard.originating_source, getattr(guard.create_fn, "keywords", {}))
        except _NotReachedError:
            return False
        except _UncheckedError:
            pass
        return True

    def _guard(self, name: str, source: Any, arguments: dict[str, Any]) -> None:
        if name == "HASATTR" and "attr" not in arguments:  # Before PyTorch 2.13 the source is the attribute itself.
            source = source.base if "NNModuleSource" in _kinds(source) else source
            source, arguments = source.base, {"attr": source.member}
        step = self._source(source)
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
        elif name == "DUPLICATE_INPUT":
            self._expect(self._step("is", step, Result(self._source(arguments["source_b"]))))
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
        self._facts[Fact(step, "tensor", (_freedom(sizes), _freedom(strides)))] = None

    def _expect_function(self, step: int) -> None:
        self._expect(self._step("attribute", step, "__code__"))
        self._expect(self._step("attribute", step, "__globals__"), "identity")
        function = self._values[step]
        if getattr(function, "_dynamo_marked_constant", False):
            # Dynamo called it once and kept the result, which may differ in another process.
            if inspect.signature(function).parameters or type(function()) not in ATOMS:
                self.is_portable = False
            else:
                self._expect(self._step("constant", step))

    def _expect_methods(self, step: int) -> None:
        """The methods that were traced, and that nothing has come to override them."""
        kind = self._values[step]
        if kind in self._classes or not is_mutable(kind):
            return
        self._classes.add(kind)
        bases = [base for base in kind.__mro__ if is_mutable(base)]
        names = {name for base in bases for name, item in vars(base).items() if self._was_traced(item)}
        if not names:
            return
        order = self._step("attribute", step, "__mro__")
        self._expect(self._step("length", order))
        for base in bases:
            self._facts[Fact(base_step := self._step("item", order, kind.__mro__.index(base)), "value")] = None
            base_step = self._find(base) or base_step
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
        standard = sysconfig.get_path("stdlib")
        return all(
            key in covered
            or code.co_filename.startswith(_LIBRARIES)
            or (code.co_filename.startswith(standard) and "site-packages" not in code.co_filename)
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
                if _kinds(source)[0] == "CallMethodItemSource" and _kinds(source.base)[0] != "FloatTensorSource":
                    continue  # Dynamo gives a symbol to each tensor of one number, even if nothing reads it.
                condition = f"math.isfinite(source{number[1]})"  # SymPy takes `x - x` for 0.
            conditions.append(re.sub(r"source(\d+)", lambda it: f"v{self.locate(sources[int(it[1])])}", condition))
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
