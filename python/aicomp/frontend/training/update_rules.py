"""The arithmetic of `torch.optim`'s SGD, Adam and AdamW, for a flat tensor of any length.

The numbers that a schedule may change, or that depend on the step's count, are run-time values.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from mlir import ir
from torch import Tensor

from aicomp.dialects.array import Array
from aicomp.dialects.context import new_context, source_location
from aicomp.dialects.function import Port, build_module
from aicomp.dialects.types import set_attributes, tensor
from aicomp.dtypes import DType
from aicomp.symbolic import Variable

Group = Mapping[str, Any]


@dataclass(frozen=True)
class Sgd:
    decays: bool
    has_momentum: bool
    is_nesterov: bool

    @classmethod
    def of(cls, group: Group) -> "Sgd":
        return cls(bool(group["weight_decay"]), bool(group["momentum"]), group["nesterov"])

    @property
    def state_names(self) -> tuple[str, ...]:
        return ("momentum_buffer",) * self.has_momentum

    def advance(self, group: Group, state: dict[str, Any], weight: Tensor) -> Sequence[float]:
        """Starts or advances a weight's state, and gives the numbers for this step."""
        share = 1 - group["dampening"]
        if self.has_momentum and state.get("momentum_buffer") is None:
            state["momentum_buffer"], share = torch.zeros_like(weight), 1
        return -1 if group["maximize"] else 1, group["lr"], group["weight_decay"], group["momentum"], share

    def update(self, numbers: Sequence[Array], gradient: Array, weight: Array, *state: Array) -> Sequence[Array]:
        sign, rate, decay, momentum, share = numbers[:5]
        gradient = gradient * sign + weight * decay if self.decays else gradient * sign
        if not self.has_momentum:
            return [weight - gradient * rate]
        speed = state[0] * momentum + gradient * share
        return [weight - (gradient + speed * momentum if self.is_nesterov else speed) * rate, speed]


@dataclass(frozen=True)
class Adam:
    decays_gradient: bool  # As against the weight itself, which is what AdamW does.
    is_amsgrad: bool

    @classmethod
    def of(cls, group: Group) -> "Adam":
        return cls(bool(group["weight_decay"]) and not group["decoupled_weight_decay"], group["amsgrad"])

    @property
    def state_names(self) -> tuple[str, ...]:
        return ("exp_avg", "exp_avg_sq", "max_exp_avg_sq")[: 2 + self.is_amsgrad]

    def advance(self, group: Group, state: dict[str, Any], weight: Tensor) -> Sequence[float]:
        if not state:
            is_wide = torch.get_default_dtype() == torch.float64 and not group["fused"]
            state["step"] = torch.zeros((), dtype=torch.float64 if is_wide else torch.float32, device="cpu")
            state.update({name: torch.zeros_like(weight) for name in self.state_names})
        state["step"].fill_(count := state["step"].item() + 1)
        (first, second), rate, decay = group["betas"], group["lr"], group["weight_decay"]
        corrections = rate / (1 - first**count), (1 - second**count) ** -0.5
        decay = decay if self.decays_gradient else 1 - rate * decay
        return -1 if group["maximize"] else 1, decay, 1 - first, second, 1 - second, group["eps"], *corrections

    def update(self, numbers: Sequence[Array], gradient: Array, weight: Array, *state: Array) -> Sequence[Array]:
        sign, decay, first_share, second, second_share, epsilon, rate, correction = numbers
        gradient = gradient * sign
        gradient, weight = (gradient + weight * decay, weight) if self.decays_gradient else (gradient, weight * decay)
        mean = state[0] + (gradient - state[0]) * first_share
        squares = [state[1] * second + gradient * second_share * gradient]
        squares += [greatest.maximum(squares[0]) for greatest in state[2:]]
        return [weight - mean * rate / (squares[-1].apply("sqrt") * correction + epsilon), mean, *squares]


Rule = Sgd | Adam
RULES: dict[type, type[Rule]] = {torch.optim.SGD: Sgd, torch.optim.Adam: Adam, torch.optim.AdamW: Adam}
NUMBER_COUNT = 8


def build_update(rule: Rule, dtype: DType, length: int) -> ir.Module:
    """It takes the numbers, the gradient, the weight and its state, and replaces the last two. `length` is a hint."""
    flat, count = Port(tensor([Variable("s", 0).expr], dtype)), 1 + len(rule.state_names)

    def body(arguments: list[ir.Value]) -> list[tuple[ir.Value, None]]:
        numbers, *tensors = map(Array, arguments)
        results = rule.update([numbers.slice(0, n, 1) for n in range(NUMBER_COUNT)], *[x.wide for x in tensors])
        return [(result.to(dtype).value, None) for result in results]

    with new_context(), source_location(type(rule).__name__.lower()):
        module = build_module([Port(tensor([NUMBER_COUNT], dtype.widened)), *[flat] * (count + 1)], body, [length])
        set_attributes(module.operation, updates=[(n, n + 2) for n in range(count)])
        return module
