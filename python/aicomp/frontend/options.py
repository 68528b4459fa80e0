"""What the user asked of a compilation."""

import json
import math
import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from aicomp.frontend.quantisation import Quantisation
from aicomp.optimisations import check_names
from aicomp.target import CudaTarget, Target, parse_target

Schedule = Mapping[str, Any] | str | os.PathLike[str]


@dataclass(frozen=True)
class Options:
    """The keyword arguments of `aicomp.compile`."""

    fallback: bool = True
    target: str | None = None
    disable: tuple[str, ...] = ()
    tune: float = 0  # Seconds for each graph.
    schedule: str | None = None  # As JSON.
    quantisation: Quantisation | None = None
    trust_addresses: bool = False
    winograd: bool = False

    @classmethod
    def checked(
        cls,
        fallback: bool = True,
        target: str | None = None,
        disable: Iterable[str] = (),
        tune: bool | float = False,
        schedule: Schedule | None = None,
        weights: str | None = None,
        group_size: int | str | None = None,
        activations: str | None = None,
        calibration: None = None,
        trust_addresses: bool | None = None,
        winograd: bool | None = None,
    ) -> "Options":
        if calibration is not None:
            raise ValueError("calibration has to run the model, which only aicomp.compile is given")
        if not isinstance(fallback, bool):
            raise TypeError(f"fallback must be True or False, not {fallback!r}")
        for name, value in {"trust_addresses": trust_addresses, "winograd": winograd}.items():
            if not isinstance(value, bool | None):
                raise TypeError(f"{name} must be True, False or None, not {value!r}")
        if target is not None:
            if not isinstance(target, str):
                raise TypeError(f"target must be a string such as 'cpu' or 'cuda:sm_90a', not {target!r}")
            parse_target(target)
        names = {disable} if isinstance(disable, str) else set(disable)
        check_names(names)
        if tune and schedule is not None:
            raise ValueError("tune searches for a schedule and schedule replays one: give only one of them")
        text = None if schedule is None else _schedule_text(schedule)
        quantisation = Quantisation.checked(weights, group_size, activations)
        if trust_addresses is None:  # Reading the wide weights at each call would undo what narrow ones gain.
            trust_addresses = quantisation is not None
        if winograd is None:  # Rounding the weights already costs far more accuracy.
            winograd = quantisation is not None
        disable = tuple(sorted(names))
        return cls(fallback, target, disable, _seconds(tune), text, quantisation, trust_addresses, winograd)

    def disabled_on(self, target: Target) -> tuple[str, ...]:
        """On a GPU a write through an old address, as by a CUDA graph, cannot be seen. So nothing is computed ahead."""
        is_blind = isinstance(target, CudaTarget) and not self.trust_addresses
        return tuple(sorted({*self.disable, "split-prepare"})) if is_blind else self.disable

    @property
    def uncalibrated(self) -> "Options":
        """For code that several layers may share, as that between graph breaks."""
        return replace(self, quantisation=self.quantisation and replace(self.quantisation, ranges=(), calibrated=()))


def _seconds(tune: bool | float) -> float:
    if tune is True:
        from aicomp.tuning import DEFAULT_SECONDS

        return DEFAULT_SECONDS
    if not isinstance(tune, int | float) or not 0 <= tune < math.inf:
        raise ValueError(f"tune must be True, False or a number of seconds, not {tune!r}")
    return float(tune)


def _schedule_text(schedule: Schedule) -> str:
    found: Any = schedule
    if isinstance(schedule, str | os.PathLike):
        try:
            found = json.loads(Path(schedule).read_bytes())
        except ValueError as error:
            raise ValueError(f"the schedule {os.fspath(schedule)} is not JSON: {error}") from None
    if not isinstance(found, Mapping):
        raise TypeError(f"a schedule is a dictionary, as from explain(fast).schedule, not a {type(found).__name__}")
    for key, choice in found.items():
        numbers = choice if isinstance(choice, list | tuple) else [choice]
        if not all(isinstance(item, str | int | float) for item in numbers):
            raise ValueError(f"the schedule's entry {key!r} must be a name, a number or a list of them, not {choice!r}")
    return json.dumps(dict(found), sort_keys=True)
