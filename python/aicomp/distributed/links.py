"""What neighbouring stages say to each other.

Each micro-batch goes down after a header, and each header is answered, with a request to stop if the receiver has
failed. A last header carries the first failure so far, and its answer the first failure anywhere. Headers and answers
always go through gloo, which notices at once that a process has died.
"""

from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

_NOTE_BYTES = 512
_IN_FLIGHT = 2  # Micro-batches that a stage may be ahead of the next: one travels while the other is worked on.
_DOWN, _UP, _DATA = range(3)  # Tags.


class StageError(RuntimeError):
    """Another stage of the pipeline has failed, or its process is gone."""


class Note(NamedTuple):
    """Going down, `samples` is how many follow, and 0 ends the stream. Going up, 0 asks for that end."""

    samples: int
    failure: str = ""

    def encode(self) -> Tensor:
        text = f"{self.samples} {self.failure}".encode(errors="replace")[:_NOTE_BYTES].ljust(_NOTE_BYTES)
        return torch.frombuffer(bytearray(text), dtype=torch.uint8)

    @classmethod
    def decode(cls, data: Tensor) -> "Note":
        count, _, failure = data.numpy().tobytes().decode(errors="ignore").partition(" ")
        return cls(int(count), failure.strip())


@dataclass(frozen=True)
class Link:
    peer: int
    control: Any
    group: Any  # For tensors,
    device: torch.device  # which travel from and to here.

    @contextmanager
    def watched(self) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:
            raise StageError(f"stage {self.peer} has stopped answering") from error

    def tell(self, note: Note, tag: int) -> Any:
        return dist.isend(note.encode(), self.peer, self.control, tag)

    def expect(self, tag: int) -> tuple[Any, Tensor]:
        data = torch.empty(_NOTE_BYTES, dtype=torch.uint8, device="cpu")
        return dist.irecv(data, self.peer, self.control, tag), data


def _heard(work: Any, data: Tensor) -> Note:
    work.wait()
    return Note.decode(data)


def link_neighbours(control: Any, kinds: Sequence[str], device: torch.device) -> list[Link | None]:
    """To the stage before and the stage after. Two GPUs use NCCL, if the default group has it."""

    def link(peer: int) -> Link | None:
        if not 0 <= peer < len(kinds):
            return None
        if kinds[peer] == device.type == "cuda" and "nccl" in dist.get_backend_config():
            return Link(peer, control, None, device)
        return Link(peer, control, control, torch.device("cpu"))

    return [link(dist.get_rank() - 1), link(dist.get_rank() + 1)]


class Inbox:
    """One stream from the stage before. It gives each micro-batch's number of samples, and its tensors."""

    def __init__(self, link: Link, layouts: Sequence[tuple[tuple[int, ...], torch.dtype]]) -> None:
        self._link, self._layouts = link, layouts
        self.wants_more = True
        self.failure = ""

    def __iter__(self) -> Iterator[tuple[int, list[Tensor]]]:
        link = self._link
        with link.watched():
            while (note := _heard(*link.expect(_DOWN))).samples:
                tensors = [torch.empty(shape, dtype=dtype, device=link.device) for shape, dtype in self._layouts]
                works: list[Any] = [dist.irecv(tensor, link.peer, link.group, _DATA) for tensor in tensors]
                for work in [*works, link.tell(Note(int(self.wants_more)), _UP)]:
                    work.wait()
                yield note.samples, tensors
        self.failure = note.failure

    def close(self, failure: str) -> None:
        with self._link.watched():
            self._link.tell(Note(0, failure), _UP).wait()


class Outbox:
    """One stream to the stage after."""

    def __init__(self, link: Link) -> None:
        self._link = link
        self._pending: deque[tuple[list[Any], tuple[Any, Tensor]]] = deque()

    def send(self, header: Note, tensors: Sequence[Tensor] = ()) -> bool:
        """Starts the transfer, and tells whether more are wanted."""
        link = self._link
        with link.watched():
            works = [link.tell(header, _DOWN)]
            works += [dist.isend(tensor.to(link.device), link.peer, link.group, _DATA) for tensor in tensors]
            self._pending.append((works, link.expect(_UP)))
        return len(self._pending) <= _IN_FLIGHT or bool(self._finish_oldest().samples)

    def close(self, failure: str) -> str:
        """Gives the failure that ended the stream, if there was one."""
        self.send(Note(0, failure))
        return [self._finish_oldest() for _ in range(len(self._pending))][-1].failure

    def _finish_oldest(self) -> Note:
        works, answer = self._pending.popleft()
        with self._link.watched():
            note = _heard(*answer)
            for work in works:
                work.wait()
        return note
