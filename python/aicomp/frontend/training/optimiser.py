"""An optimiser's `step`, compiled. Nothing is traced: one small program updates each weight in turn."""

import array
import inspect
import time
import types
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from aicomp.frontend import codegen, devices, private
from aicomp.frontend.launch import CompiledPart
from aicomp.frontend.module import CompiledFunction
from aicomp.frontend.options import Options
from aicomp.frontend.plan import Plan
from aicomp.frontend.report import Compilation
from aicomp.frontend.training.update_rules import NUMBER_COUNT, RULES, Rule, build_update
from aicomp.importer.registry import dtype_of

_DTYPES = (torch.float32, torch.float64, torch.bfloat16, torch.float16)
_CPU = torch.device("cpu")
# Elements for each thread in one call. Its kernels read what the others wrote, which is then still in the L2 cache.
_CHUNK = 1 << 16


def optimiser_behind(step: Any) -> Optimizer | None:
    """The optimiser whose own `step` this is, if there is a rule for it."""
    owner = getattr(step, "__self__", None)
    if getattr(step, "_wrapped_by_lr_sched", False) and inspect.isfunction(step):
        owner = inspect.getclosurevars(step).nonlocals.get("opt_ref", lambda: None)()
    function = getattr(step, "__func__", getattr(step, "__wrapped__", None))
    kind: Any = type(owner)
    return owner if kind in RULES and function is kind.step and getattr(function, "hooked", False) else None


class _Update:
    """One rule's program, for one type."""

    def __init__(self, rule: Rule, dtype: torch.dtype, options: Options) -> None:
        target = devices.target_for(_CPU, options.target)
        length = _CHUNK * target.threads
        text = codegen.text_of(module := build_update(rule, dtype_of(dtype), length))
        program = codegen.generate(text, target, options.disable, module)
        part = CompiledPart(program, _CPU, (length,), text, target, options.disable, {})
        code = Plan("def bind(): pass", (), (part,), (), True).link()
        self.is_in_place = len(program.in_place) == program.output_count
        self.report, self._run = code.report, code.launchers[0].entry(())
        self._code = "d" if dtype == torch.float64 else "f"

    def __call__(self, numbers: Sequence[float], gradient: Tensor, written: Sequence[Tensor]) -> None:
        buffer = array.array(self._code, [*numbers, *[0] * (NUMBER_COUNT - len(numbers))])
        addresses = [private.read_address(gradient), *[tensor.data_ptr() for tensor in written] * 2]
        count, threads, width = gradient.numel(), torch.get_num_threads(), gradient.element_size()
        for start in range(0, count, _CHUNK * threads):
            length = min(count - start, _CHUNK * threads)
            moved = [address + start * width for address in addresses]
            self._run(threads if 4 * length > _CHUNK else 1, length, buffer.buffer_info()[0], *moved)


class CompiledStep(CompiledFunction):
    """A step that has no rule here, such as one on a GPU or with sparse gradients, is traced like any function."""

    __slots__ = ("_hooked", "_optimiser", "_traced", "_updates")

    def __init__(self, step: Callable[..., Any], optimiser: Optimizer, options: Options) -> None:
        super().__init__(step, options)
        self._optimiser = optimiser
        self._updates: dict[tuple[Rule, torch.dtype], _Update] = {}
        self._hooked = Optimizer.profile_hook_step(self._step)
        unhooked = vars(type(optimiser).step)["__wrapped__"]
        self._traced = CompiledFunction(types.MethodType(unhooked, optimiser), options)
        self._traced._aicomp.journal = self._aicomp.journal
        self._wrapped_by_lr_sched = True  # Like a scheduler's own wrapper, it notes that the optimiser has stepped.

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            return super().__call__(*args, **kwargs)
        self._optimiser._opt_called = True  # type: ignore[attr-defined]
        return self._hooked(self._optimiser, *args, **kwargs)

    def _step(self, optimiser: Any, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = None if closure is None else closure()
        rules = [RULES[type(optimiser)].of(group) for group in optimiser.param_groups]
        work = [
            (rule, group, [weight for weight in group["params"] if weight.grad is not None])
            for rule, group in zip(rules, optimiser.param_groups, strict=True)
        ]
        if not self._can_update(optimiser, work):
            self._traced()
            return loss
        used: dict[Any, None] = {}
        changed: list[Tensor] = []
        for rule, group, weights in work:
            settings = {name: _number(value) for name, value in group.items() if name != "params"}
            for weight in weights:
                state, gradient = optimiser.state[weight] if rule.state_names else {}, weight.grad
                numbers, update = rule.advance(settings, state, weight), self._update(rule, weight.dtype)
                if not _in_one_order(gradient, weight):
                    gradient = torch.empty_like(weight).copy_(gradient.detach())
                update(numbers, gradient, written := [weight, *[state[name] for name in rule.state_names]])
                used[update.report] = None
                changed += written
        torch.autograd.graph.increment_version(changed)
        self._aicomp.journal.latest = tuple(used)
        return loss

    def _can_update(self, optimiser: Any, work: list[tuple[Rule, Any, list[Any]]]) -> bool:
        if private.active_transform() or getattr(optimiser, "found_inf", None) is not None:
            return False
        return all(
            not group["differentiable"]
            and not group.get("capturable")
            and _is_flat(weight, optimiser.state.get(weight, {}), rule)
            and self._update(rule, weight.dtype).is_in_place
            for rule, group, weights in work
            for weight in weights
        )

    def _update(self, rule: Rule, dtype: torch.dtype) -> _Update:
        if (update := self._updates.get((rule, dtype))) is None:
            start = time.perf_counter()
            update = self._updates[rule, dtype] = _Update(rule, dtype, self._aicomp.options)
            inputs = f"{str(dtype).removeprefix('torch.')}[s0]"
            self._aicomp.journal.history.append(
                Compilation(f"first use of {rule}", inputs, time.perf_counter() - start)
            )
        return update


def _number(value: Any) -> Any:
    if isinstance(value, tuple | list):
        return [*map(_number, value)]
    return value.item() if isinstance(value, Tensor) and value.numel() == 1 else value


def _in_one_order(first: Tensor, second: Tensor) -> bool:
    return first.stride() == second.stride() or (first.is_contiguous() and second.is_contiguous())


def _is_flat(weight: Any, state: dict[str, Any], rule: Rule) -> bool:
    """Whether the weight and its state fill their memory, in the same order."""
    kept = [state[name] for name in rule.state_names if state.get(name) is not None]
    if not all(private.is_plain(x) and x.is_cpu and not x.is_neg() for x in (weight, weight.grad, *kept)):
        return False
    is_alike = all(x.dtype == weight.dtype and x.shape == weight.shape for x in (weight.grad, *kept))
    is_dense = weight.is_contiguous() or torch.ops.aten.is_non_overlapping_and_dense(weight)
    return bool(is_alike and is_dense and weight.dtype in _DTYPES and all(_in_one_order(x, weight) for x in kept))
