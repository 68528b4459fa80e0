"""One process's part of a pipeline."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from aicomp.distributed.links import Inbox, Link, Note, Outbox, StageError
from aicomp.distributed.program import StageProgram
from aicomp.frontend.report import Report

MicroBatch = tuple[int, list[Tensor]]  # The tensors are padded beyond that many samples.


class Stage:
    """Every process makes the same calls. The first one's arguments count, and the last gets the results."""

    def __init__(self, program: StageProgram, before: Link | None, after: Link | None) -> None:
        self._program, self._before, self._after = program, before, after
        self._is_running = False
        self.is_first, self.is_last = before is None, after is None

    @property
    def weights(self) -> Mapping[str, Tensor]:
        """All that this process holds, by name."""
        return self._program.weights

    @property
    def ir(self) -> str:
        """All the stages, with their sends and receives."""
        return self._program.ir

    def report(self) -> Report:
        part = self._program.part
        workspace = part.program.workspace_bytes((), torch.get_num_threads())
        return Report(list(part.program.kernels), [], workspace, parts=[part]).timed(None)

    def __call__(self, *inputs: Tensor) -> Any:
        """Runs a batch of any number of samples, as micro-batches."""

        def micro_batches() -> Iterator[MicroBatch]:
            self._check(inputs)
            yield from map(self._padded, zip(*[x.split(self._program.samples) for x in inputs], strict=True))

        results = list(self._run(micro_batches()))
        if not self.is_last:
            return None
        if len(results) == 1:
            return self._program.rebuild(results[0])
        self._require_samples()
        return self._program.rebuild([torch.cat(parts) for parts in zip(*results, strict=True)])

    def stream(self, batches: Iterable[Tensor | Sequence[Tensor]] = ()) -> Iterator[Any]:
        """Gives a result for each micro-batch. Another thread fetches the next one meanwhile."""

        def micro_batches() -> Iterator[MicroBatch]:
            for batch in batches:
                self._check(inputs := (batch,) if isinstance(batch, Tensor) else batch)
                yield self._padded(inputs)

        for results in self._run(micro_batches()):
            yield self._program.rebuild(results) if self.is_last else None

    def _check(self, inputs: Any) -> None:
        if not isinstance(inputs, tuple | list) or not all(isinstance(x, Tensor) and x.dim() for x in inputs):
            raise TypeError("a batch must be a tensor or a tuple of tensors, each with an axis of samples")
        found, wanted = [(tuple(x.shape[1:]), x.dtype) for x in inputs], self._program.inputs
        if found != [(shape[1:], dtype) for shape, dtype in wanted]:
            raise ValueError(f"the pipeline takes samples of {[(s[1:], d) for s, d in wanted]}, not {found}")
        if len({len(x) for x in inputs}) != 1 or not len(inputs[0]):
            raise ValueError(f"the inputs must have one number of samples, which is not 0: {[*map(len, inputs)]}")

    def _padded(self, inputs: Sequence[Tensor]) -> MicroBatch:
        count, most = len(inputs[0]), self._program.samples
        if count > most:
            raise ValueError(f"a micro-batch has at most {most} samples, not {count}")
        # These are copies, since the loader may fill its own tensors again while they are in use.
        return count, [torch.cat([x.detach(), *[x.detach()[-1:]] * (most - count)]).contiguous() for x in inputs]

    def _require_samples(self) -> None:
        if any(shape[:1] != (self._program.samples,) for shape, _ in self._program.outputs):
            raise ValueError("a result has no axis of samples, so each batch must be just one whole micro-batch")

    def _run(self, own: Iterator[MicroBatch]) -> Iterator[list[Tensor]]:
        if self._is_running:
            raise RuntimeError("an earlier stream of this stage is still open")
        program, self._is_running = self._program, True
        inbox = Inbox(self._before, program.inputs) if self._before else None
        outbox = Outbox(self._after) if self._after else None
        source = _Ahead(iter(inbox) if inbox else own)
        error: Exception | None = None
        try:
            for count, tensors in source:
                results = program([tensor.to(program.device) for tensor in tensors])
                if outbox and not outbox.send(Note(count), results):
                    break
                if not outbox and count < program.samples:
                    self._require_samples()
                    results = [result[:count] for result in results]
                yield [] if outbox else results
        except GeneratorExit:  # The caller has left its loop, which ends the others' too.
            self._finish(source, inbox, outbox, None)
            raise
        except Exception as caught:
            error = caught
        if failure := self._finish(source, inbox, outbox, error):
            raise error or StageError(failure)

    def _finish(self, source: "_Ahead", inbox: Inbox | None, outbox: Outbox | None, error: Exception | None) -> str:
        """Ends the stream in every process, and gives the reason if that is a failure."""
        failure = "" if error is None else f"stage {dist.get_rank()} failed with {error!r}"
        failure = str(error) if isinstance(error, StageError) else failure
        self._is_running = False
        try:
            if inbox:
                inbox.wants_more = False
                for _ in source:
                    pass
                failure = inbox.failure or failure
        except StageError as lost:
            failure = failure or str(lost)
        source.close()
        try:
            failure = outbox.close(failure) if outbox else failure
        except StageError as lost:
            failure = failure or str(lost)
        with suppress(StageError):
            if inbox:
                inbox.close(failure)
        return failure


class _Ahead:
    """An iterator whose next item is fetched while the caller works on this one."""

    def __init__(self, items: Iterator[MicroBatch]) -> None:
        self._items, self._pool = items, ThreadPoolExecutor(1, "aicomp stage")
        self._next: Any = self._pool.submit(next, items, None)

    def __iter__(self) -> "_Ahead":
        return self

    def __next__(self) -> MicroBatch:
        future, self._next = self._next, None
        item: MicroBatch | None = future and future.result()
        if item is None:
            raise StopIteration
        self._next = self._pool.submit(next, self._items, None)
        return item

    def close(self) -> None:
        self._pool.shutdown(wait=False)
