"""DDP's communication hook for an 8-bit wire."""

import functools
import weakref
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor
from torch._C._distributed_c10d import GradBucket
from torch.nn.parallel import DistributedDataParallel

from closeranks._native import Communicator
from closeranks.torch import _ddp
from closeranks.torch._error_feedback import FeedbackAverage
from closeranks.torch._registry import communicator
from closeranks.torch._sparse import all_reduce_sparse


class CompressingHook:
    def __init__(self, model: DistributedDataParallel, wire: str, error_feedback: bool) -> None:
        self._model = weakref.proxy(model)
        self._wire = wire
        self._error_feedback = error_feedback
        self._averager: _Averager | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of a DDP does not run its hooks, but does copy their state."""
        return object, ()

    def run(self, bucket: GradBucket) -> torch.futures.Future[Tensor]:
        group = self._model.process_group
        comm = communicator(group)
        if self._averager is None or self._averager.parent is not comm:
            self._averager = _Averager(comm, self._wire, self._error_feedback)
        job = self._averager.start(bucket)
        _ddp.wait_before_ddp_does(group, functools.partial(self._averager.wait, job))
        return _torch_future(job)


class _Averager:
    """Averages buckets while backward goes on, for as long as the group keeps its members.

    A bucket takes several calls. They have a communicator of their own, since the model's other
    calls would come between them in a different order on each rank.
    """

    def __init__(self, parent: Communicator, wire: str, error_feedback: bool) -> None:
        self.parent = parent
        self._comm = parent.split(0)
        self._wire = wire
        self._feedback = FeedbackAverage(self._comm, wire) if error_feedback else None
        self._residuals = _Residuals()
        self._thread = ThreadPoolExecutor(1, "cr-gradients")

    def start(self, bucket: GradBucket) -> Future[Tensor]:
        arguments = (bucket.index(), bucket.buffer(), bucket.parameters())
        return self._thread.submit(self._average, *arguments)

    def wait(self, job: Future[Tensor]) -> None:
        try:
            job.result()
        except KeyboardInterrupt:
            # Or the thread would keep the process alive until its call times out.
            self._comm.interrupt()
            raise

    def _average(self, index: int, gradients: Tensor, parameters: list[Tensor]) -> Tensor:
        if gradients.is_sparse:
            all_reduce_sparse(self._comm, gradients, "avg", None)
            return gradients
        # Not in place: after a failure, DDP may fill the bucket again before this has ended.
        if self._feedback is None:
            values = gradients.float() if gradients.dtype == torch.float64 else gradients
            return self._comm.all_reduce(values, "avg", wire=self._wire).to(gradients.dtype)
        residual = self._residuals.of_bucket(index, parameters)
        average = self._feedback(gradients, residual).to(gradients.dtype)
        if not average.sum(dtype=torch.float32).isfinite():
            self._residuals.forget_after_step()
        return average


class _Residuals:
    """What this rank still owes to each parameter, wherever DDP moves it among the buckets."""

    def __init__(self) -> None:
        self._by_parameter: dict[int, Tensor] = {}
        self._by_bucket: dict[int, tuple[list[int], Tensor]] = {}
        self._last_index = -1
        self._spoilt = False

    def of_bucket(self, index: int, parameters: list[Tensor]) -> Tensor:
        if self._spoilt and index <= self._last_index:
            self._by_parameter.clear()
            self._by_bucket.clear()
            self._spoilt = False
        self._last_index = index
        keys = [id(parameter) for parameter in parameters]
        if index not in self._by_bucket or self._by_bucket[index][0] != keys:
            self._by_bucket[index] = keys, self._lay_out(parameters)
        return self._by_bucket[index][1]

    def forget_after_step(self) -> None:
        """All buckets: the finite ones of a step that overflowed may be far too large as well."""
        self._spoilt = True

    def _lay_out(self, parameters: list[Tensor]) -> Tensor:
        lengths = [each.numel() * (2 if each.is_complex() else 1) for each in parameters]
        residual = torch.zeros(sum(lengths), dtype=torch.float32, device="cpu")
        for parameter, part in zip(parameters, residual.split_with_sizes(lengths), strict=True):
            if id(parameter) in self._by_parameter:
                part.copy_(self._by_parameter[id(parameter)])
            self._by_parameter[id(parameter)] = part
        return residual


def _torch_future(job: Future[Tensor]) -> torch.futures.Future[Tensor]:
    ended: torch.futures.Future[None] = torch.futures.Future()
    # An error that is set on a future crashes DDP; one that a callback raises does not.
    future = ended.then(lambda _: job.result())
    job.add_done_callback(lambda _: ended.set_result(None))
    return future
