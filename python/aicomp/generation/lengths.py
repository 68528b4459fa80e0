"""Compiles for any number of tokens from the first call on, where other sizes have to be seen to change."""

import copy
from typing import Any

import torch
from torch import Tensor

from aicomp.frontend.dispatch import Dispatcher, Frame
from aicomp.frontend.variant import Recipe
from aicomp.generation.room import TOKENS
from aicomp.generation.step import new_tokens

# The sizes that the code is tuned for: a chat's first message, its context later on, and the room for that.
PROMPT, CONTEXT, CAPACITY = 128, 256, 1024


def _mark_varying(tensor: Tensor, axis: int, usual: int) -> None:
    torch._dynamo.maybe_mark_dynamic(tensor, axis)
    vars(tensor).setdefault("_aicomp_usual_sizes", {})[axis] = usual


class _Marker:
    """Makes aliases of a call's tensors that tell Dynamo which sizes vary. The caller's own carry no marks."""

    def __init__(self, batch: int, batch_varies: bool) -> None:
        self._batch, self._batch_varies = batch, batch_varies
        self._aliases: dict[int, Tensor] = {}  # A tensor that is passed twice is still one object.

    def tensor(self, tensor: Tensor, axis: int | None, usual: int, batch_axis: int = 0) -> Tensor:
        alias = self._aliases.setdefault(id(tensor), tensor.detach())
        if tensor.dim() > 1 and tensor.shape[batch_axis] == self._batch:
            (torch._dynamo.maybe_mark_dynamic if self._batch_varies else torch._dynamo.mark_static)(alias, batch_axis)
        if axis is not None:
            _mark_varying(alias, axis % alias.dim(), usual)
        return alias

    def argument(self, value: Any, name: str, mask_size: int) -> Any:
        """Finds the axis of tokens in ids, positions, masks and embeddings."""
        if name == "encoder_outputs" and isinstance(value, dict):
            value = copy.copy(value)
            for key, item in list(value.items()):
                value[key] = self.argument(item, key, mask_size)
        if type(value) is not Tensor or not value.dim() or (value.requires_grad and torch.is_grad_enabled()):
            return value
        if value.dim() == 3 and ("embeds" in name or "hidden_state" in name):
            return self.tensor(value, 1, PROMPT)
        if "mask" in name:
            return self.tensor(value, -1, mask_size)
        return self.tensor(value, None if value.is_floating_point() else -1, PROMPT)

    def call(self, args: tuple[Any, ...], kwargs: dict[str, Any], mask_size: int) -> tuple[Any, Any]:
        marked = {name: self.argument(value, name, mask_size) for name, value in kwargs.items()}
        return tuple(self.argument(value, "", mask_size) for value in args), marked


class PromptDispatcher(Dispatcher):
    """For a model that is given whole sequences.

    One sequence gets code of its own, and so does the first larger batch. Any other makes the batch's size symbolic.
    """

    _first_batch = 1

    def _marker(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> _Marker:
        tokens = new_tokens(args, kwargs)
        batch = len(tokens) if isinstance(tokens, Tensor) and tokens.dim() else 1
        self._first_batch = batch if self._first_batch == 1 else self._first_batch
        return _Marker(batch, batch != self._first_batch)

    def _compile(self, key: str, frame: Frame) -> Recipe:
        model, args, kwargs = frame
        return super()._compile(key, (model, *self._marker(args, kwargs).call(args, kwargs, PROMPT)))


class StepDispatcher(PromptDispatcher):
    """For a `Step`."""

    def _compile(self, key: str, frame: Frame) -> Recipe:
        name, stacks, windows, extent, encoded, args, kwargs = frame[1]
        marker = self._marker(args, kwargs)
        stacks = tuple(marker.tensor(stack, TOKENS, CAPACITY, batch_axis=1) for stack in stacks)
        encoded = encoded and tuple(marker.tensor(tensor, TOKENS, CONTEXT) for tensor in encoded)
        extent = extent.detach()
        for axis in range(extent.dim() - 1):
            _mark_varying(extent, axis, CONTEXT)
        marked = name, stacks, windows, extent, encoded, *marker.call(args, kwargs, CONTEXT)
        return Dispatcher._compile(self, key, (frame[0], marked, {}))
