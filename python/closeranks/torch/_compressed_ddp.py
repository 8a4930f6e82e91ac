"""DDP's communication hook for an 8-bit wire."""

import functools
import weakref
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor
from torch._C._distributed_c10d import GradBucket
from torch.nn.parallel import DistributedDataParallel

from closeranks import _native
from closeranks._native import Communicator
from closeranks.torch import _ddp, _futures
from closeranks.torch._block_layout import BLOCK, BlockLayout
from closeranks.torch._error_feedback import FeedbackSum
from closeranks.torch._registry import communicator
from closeranks.torch._sparse import all_reduce_sparse


class CompressingHook(_ddp.HookState):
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
        complete, future = _futures.chained(lambda _: job.result())
        job.add_done_callback(lambda _: complete())
        return future

    def release(self) -> None:
        averager, self._averager = self._averager, None
        if averager is not None:
            averager.close()


class _Averager:
    """Averages buckets while backward goes on, for as long as the group keeps its members.

    A bucket takes several calls. They have a communicator of their own, since the model's other
    calls would come between them in a different order on each rank.
    """

    def __init__(self, parent: Communicator, wire: str, error_feedback: bool) -> None:
        self.parent = parent
        self._comm = parent.split(0)
        self._wire = wire
        self._feedback = FeedbackSum(self._comm, wire) if error_feedback else None
        self._buckets: dict[int, _Bucket] = {}
        # By parameter, since DDP may move a parameter to another bucket.
        self._residuals: dict[int, Tensor] = {}
        self._thread = ThreadPoolExecutor(1, "cr-gradients")
        self._latest: Future[Tensor] | None = None

    def start(self, bucket: GradBucket) -> Future[Tensor]:
        arguments = (bucket.index(), bucket.buffer(), bucket.parameters())
        self._latest = self._thread.submit(self._average, *arguments)
        return self._latest

    def wait(self, job: Future[Tensor]) -> None:
        try:
            job.exception()
        except BaseException:  # From a signal's handler.
            # Or the thread would keep the process alive until its call times out.
            self._comm.interrupt()
            raise
        job.result()

    def close(self) -> None:
        communicators = [self._comm, *(self._feedback.communicators if self._feedback else ())]
        if self._latest is not None and not self._latest.done():
            for comm in communicators:
                _native.report_own_fault(comm, "left with gradients pending")
        self._thread.shutdown()
        for comm in communicators:
            comm.close()

    def _average(self, index: int, gradients: Tensor, parameters: list[Tensor]) -> Tensor:
        comm = self._comm
        if gradients.is_sparse:
            all_reduce_sparse(self._comm, gradients, "avg", None)
            return gradients
        bucket = self._buckets.get(index)
        if bucket is None or bucket.keys != [id(parameter) for parameter in parameters]:
            bucket = self._buckets[index] = _Bucket(parameters)
            if self._feedback is not None and bucket.take_residuals(self._residuals):
                self._feedback.redistribute(bucket.residual)
        if self._feedback is None:
            dtype = torch.float32 if gradients.dtype == torch.float64 else None
            # The call cuts its input evenly, which must be between blocks.
            padded = bucket.layout.pad(gradients, dtype, multiple=comm.size)
            values = comm.all_reduce(padded, "avg", wire=self._wire)
        else:
            values = bucket.layout.pad(gradients, torch.float32).div_(comm.size)
            self._feedback(values.view(-1, BLOCK), bucket.residual, bucket.tensor_ids)
        # Not in place: after a failure, DDP may fill the bucket again before this has ended.
        return bucket.layout.unpad(values, torch.empty_like(gradients))


class _Bucket:
    residual: Tensor

    def __init__(self, parameters: list[Tensor]) -> None:
        self.keys = [id(parameter) for parameter in parameters]
        self.layout = BlockLayout(each.numel() * (1 + each.is_complex()) for each in parameters)
        counts = torch.tensor(self.layout.block_counts, device="cpu")
        self.tensor_ids = torch.repeat_interleave(counts)

    def take_residuals(self, residuals: dict[int, Tensor]) -> bool:
        """Move those of its parameters into one tensor, and say whether there were any."""
        self.residual = torch.zeros(len(self.tensor_ids), BLOCK, dtype=torch.float32, device="cpu")
        found = any(key in residuals for key in self.keys)
        parts = self.residual.split_with_sizes(self.layout.block_counts)
        for key, part in zip(self.keys, parts, strict=True):
            if key in residuals:
                part.copy_(residuals[key])
            residuals[key] = part
        return found
