"""An input that is only unbound, and whose pieces are written, is traced as if each piece were an input.

That suits a cache with a piece for each layer. A call then has one tensor to check, and yet the layers share their
kernels, since each piece has an address of its own.
"""

from collections.abc import Iterable
from typing import Any

import torch
from torch import fx

from aicomp.frontend.capture import fakes
from aicomp.frontend.capture.recorder import BOOKKEEPING, Recorder


def is_piece(node: fx.Node) -> bool:
    """Whether it is `select(input, 0, number)` for such an input."""
    return "is_piece" in node.meta


def _only_unbinding(source: fx.Node) -> fx.Node | None:
    users = [user for user in source.users if user.users]
    if len(users) == 1 and users[0].target in ("unbind", torch.unbind) and not users[0].kwargs:
        return users[0] if users[0].args[1:] in ((), (0,)) else None
    return None


class Stacks:
    """`inputs` pairs each placeholder of Dynamo's graph with the recorder's."""

    def __init__(self, recorder: Recorder, inputs: Iterable[tuple[fx.Node, fx.Node]]) -> None:
        self.results: dict[fx.Node, Any] = {}  # What each unbinding gives.
        self._recorder = recorder
        self._pieces: dict[fx.Node, list[fx.Node]] = {}
        for source, node in inputs:
            stack = node.meta["val"]
            if (unbinding := _only_unbinding(source)) and type(stack.shape[0]) is int and stack.is_contiguous():
                self.results[unbinding] = tuple(stack.new_empty(stack.shape[1:]) for _ in range(stack.shape[0]))
                self._pieces[node] = [*map(recorder.add_input, self.results[unbinding])]

    def are_written(self) -> bool:
        return not any(map(self._recorder.written_inputs.isdisjoint, self._pieces.values()))

    def rejoin(self) -> set[fx.Node]:
        """Makes the pieces in the finished graph views of their inputs. Gives the inputs that are written."""
        graph = self._recorder.graph
        for stack, pieces in self._pieces.items():
            for number, piece in enumerate(pieces):
                with graph.inserting_before(piece):
                    view = fakes.new_node(graph, "call_function", torch.ops.aten.select.int, (stack, 0, number), {})
                view.meta.update(piece.meta, host=BOOKKEEPING, is_piece=True)
                piece.replace_all_uses_with(view)
                graph.erase_node(piece)
        return self._recorder.written_inputs | self._pieces.keys()
