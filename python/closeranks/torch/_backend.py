"""The c10d Backend: turns each of torch's calls into native ones."""

import functools
import threading
from collections.abc import Callable
from datetime import timedelta
from typing import Any, ParamSpec, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C import _distributed_c10d as c10d

from closeranks import _native
from closeranks._errors import Evicted, RankFailure, Timeout
from closeranks._native import Collective, run_batch, run_flat
from closeranks.torch import _barriers, _membership, _tables
from closeranks.torch._sparse import all_reduce_sparse
from closeranks.torch._work import Completer, Work

P = ParamSpec("P")
R = TypeVar("R")
Tensors = list[Tensor]

# Also when it stands in for Gloo: DDP casts any backend that is named "gloo" to Gloo's C++ class.
NAME = "closeranks"

_SUM = dist.ReduceOp.SUM
_NO_TIME = timedelta(0)
profiling = torch._C._autograd._profiler_enabled

_OPS = {
    dist.ReduceOp.AVG: "avg",
    dist.ReduceOp.PRODUCT: "prod",
    dist.ReduceOp.MIN: "min",
    dist.ReduceOp.MAX: "max",
    dist.ReduceOp.BAND: "and",
    dist.ReduceOp.BOR: "or",
    dist.ReduceOp.BXOR: "xor",
}


def reduction_of(opts: Any) -> tuple[str, float | None]:
    """The op and the factor. The native call refuses, in its turn, an op that it does not know."""
    op = opts.reduceOp
    if op == _SUM:  # It takes a fifth of the time of what follows.
        return "sum", None
    kind = op.op
    if name := _OPS.get(kind):
        return name, None
    return ("premul_sum", op.factor) if kind.name == "PREMUL_SUM" else (kind.name, None)


def _profiled(label: str) -> Callable[[Callable[P, R]], Callable[P, R]]:
    def decorate(method: Callable[P, R]) -> Callable[P, R]:
        @functools.wraps(method)
        def call(*args: P.args, **kwargs: P.kwargs) -> R:
            if not profiling():
                return method(*args, **kwargs)
            with torch.profiler.record_function(f"closeranks:{label}"):
                return method(*args, **kwargs)

        return call

    return decorate


class Backend(c10d.Backend):
    # torch crashes if it reads one of these and it is not defined here.
    supports_splitting = supports_coalescing = property(lambda _: False)
    supports_window = supports_abort_hooks = property(lambda _: False)
    supports_shrinking = supports_reconfigure = property(lambda self: self.group() is not None)
    supports_time_estimate = _supports_time_estimate = property(lambda _: False)

    def __init__(self, rank: int, size: int, timeout: timedelta) -> None:
        """It can make no call until it has adopted a communicator."""
        super().__init__(rank, size)
        self.member = self._rank = rank
        self._size = size
        # None in a group that is shared with another backend, whose members we cannot change.
        self.group: Callable[[], Any] = lambda: None
        self.calls_made = 0
        self.latest = threading.local()
        self.timeout = timeout
        self._options = c10d.Backend.Options(NAME, timeout)
        self._completer = Completer()
        # Making a Work takes longer than a barrier.
        self._finished = Work([], [], self._completer, lambda: None)

    @functools.cached_property
    def communicator(self) -> _native.Communicator:
        raise RuntimeError(
            "a group made with enable_reconfigure needs _reconfigure before any call"
        )

    @property
    def joined(self) -> bool:
        return "communicator" in vars(self)

    def adopt(self, communicator: _native.Communicator) -> None:
        # A callback of an old call could otherwise make a call on the new communicator.
        self._completer.drain()
        self.communicator = communicator
        self._rank, self._size = communicator.rank, communicator.size
        self.member = communicator.members[self._rank]
        self.calls_made = 0

    def rank(self) -> int:
        return self._rank

    def size(self) -> int:
        return self._size

    @property
    def options(self) -> c10d.Backend.Options:
        return self._options

    def getBackendName(self) -> str:
        return NAME

    def set_timeout(self, timeout: timedelta) -> None:
        if self.joined:
            _native.set_timeout(self.communicator, timeout)
        self.timeout = self._options._timeout = timeout

    def _get_sequence_number_for_group(self) -> int:
        return self.calls_made

    def _set_sequence_number_for_group(self) -> None:
        """Every rank counts from zero already."""

    def abort(self) -> None:
        if self.joined:
            _native.abort(self.communicator)

    def shutdown(self) -> None:
        if self.joined:
            self.communicator.close()

    def shrink(self, ranks: list[int], _flags: int = 0, options: Any = None) -> "Backend":
        members = self.communicator.members
        _membership.shrink(self.group(), [members[rank] for rank in ranks])
        if options is not None:
            self.set_timeout(options._timeout)
        _tables.let_shrink_group_work_in_place()
        return self

    def get_reconfigure_handle(self) -> str:
        return _membership.reconfigure_handle(self.group())

    def reconfigure(self, opts: Any) -> Work:
        _membership.reconfigure(self.group(), opts)
        return Work([], [], self._completer, self.group)

    def get_error(self) -> c10d.ErrorType:
        fault = _native.fault(self.communicator) if self.joined else None
        if fault is None:
            return c10d.ErrorType.SUCCESS
        if isinstance(fault, Timeout):
            return c10d.ErrorType.TIMEOUT
        if isinstance(fault, Evicted):
            return c10d.ErrorType.COMM_ERROR
        remote = isinstance(fault, RankFailure) or self.member not in fault.members
        return c10d.ErrorType.REMOTE_ERROR if remote else c10d.ErrorType.COMM_ERROR

    def _work(self, calls: list[Any], outputs: Tensors, in_turn: bool = True) -> Work:
        self.calls_made += in_turn
        pending = [] if calls == [None] else calls  # A blocking call gives None.
        work = Work(pending, outputs, self._completer if in_turn else None, self.group)
        if "work" in vars(self.latest):
            self.latest.work = work
        return work

    def _work_of(self, call: _native.Work[None], outputs: Any) -> Work:
        """For a call that the group's native method has started, given its first argument."""
        if type(outputs) is not list:
            outputs = [outputs]
        return self._work([call], _chain(outputs) if type(outputs[0]) is list else outputs)

    def _run(
        self, collective: Collective, inputs: list[Any], outputs: list[Any], opts: Any, *rest: Any
    ) -> list[Any]:
        """Make a native call for each pair. Only the root of some calls has both sides."""
        if max(len(inputs), len(outputs)) != 1:
            return [run_batch(self.communicator, collective, inputs, outputs, opts.asyncOp, *rest)]
        pair = (inputs[0] if inputs else None, outputs[0] if outputs else None)
        return [run_flat(self.communicator, collective, *pair, opts.asyncOp, *rest)]

    @_profiled("all_reduce")
    def allreduce(self, tensors: Tensors, opts: Any) -> Work:
        for tensor in tensors:
            if tensor.is_sparse:
                return self._allreduce_sparse(tensors, opts)
        calls = self._run(Collective.all_reduce, tensors, tensors, opts, *reduction_of(opts))
        return self._work(calls, tensors)

    allreduce_coalesced = allreduce_sparse = allreduce

    def _allreduce_sparse(self, tensors: Tensors, opts: Any) -> Work:
        for tensor in tensors:
            all_reduce_sparse(self.communicator, tensor, *reduction_of(opts))
        return self._work([], tensors)

    @_profiled("reduce")
    def reduce(self, tensors: Tensors, opts: Any) -> Work:
        rest = (*reduction_of(opts), opts.rootRank)
        return self._work(self._run(Collective.reduce, tensors, tensors, opts, *rest), tensors)

    @_profiled("broadcast")
    def broadcast(self, tensors: Tensors, opts: Any) -> Work:
        calls = self._run(Collective.broadcast, tensors, tensors, opts, *_rooted(opts))
        return self._work(calls, tensors)

    @_profiled("all_gather")
    def allgather(self, outputs: list[Tensors], inputs: Tensors, opts: Any) -> Work:
        return self._work(self._run(Collective.all_gather, inputs, outputs, opts), _chain(outputs))

    @_profiled("all_gather")
    def allgather_coalesced(self, by_rank: list[Tensors], inputs: Tensors, opts: Any) -> Work:
        # A list that is short leaves a gap, which the native call reports in its turn.
        longest = max([len(inputs), *map(len, by_rank)])
        outputs = [[row[index] for row in by_rank if index < len(row)] for index in range(longest)]
        return self._work(self._run(Collective.all_gather, inputs, outputs, opts), _chain(by_rank))

    @_profiled("all_gather")
    def all_gather_single_coalesced(self, outputs: Tensors, inputs: Tensors, opts: Any) -> Work:
        return self._work(self._run(Collective.all_gather, inputs, outputs, opts), outputs)

    def all_gather_single(self, output: Tensor, tensor: Tensor, opts: Any) -> Work:
        return self.all_gather_single_coalesced([output], [tensor], opts)

    @_profiled("gather")
    def gather(self, outputs: list[Tensors], inputs: Tensors, opts: Any) -> Work:
        calls = self._run(Collective.gather, inputs, outputs, opts, *_rooted(opts))
        return self._work(calls, _chain(outputs))

    @_profiled("gather")
    def gather_single(self, output: Tensor, tensor: Tensor, opts: Any) -> Work:
        calls = self._run(Collective.gather, [tensor], [output], opts, *_rooted(opts))
        return self._work(calls, [output])

    @_profiled("scatter")
    def scatter(self, outputs: Tensors, inputs: list[Tensors], opts: Any) -> Work:
        calls = self._run(Collective.scatter, inputs, outputs, opts, *_rooted(opts))
        return self._work(calls, outputs)

    @_profiled("reduce_scatter")
    def reduce_scatter(self, outputs: Tensors, inputs: list[Tensors] | Tensors, opts: Any) -> Work:
        calls = self._run(Collective.reduce_scatter, inputs, outputs, opts, *reduction_of(opts))
        return self._work(calls, outputs)

    reduce_scatter_single_coalesced = reduce_scatter

    def reduce_scatter_single(self, output: Tensor, tensor: Tensor, opts: Any) -> Work:
        return self.reduce_scatter([output], [tensor], opts)

    @_profiled("all_to_all")
    def alltoall(self, outputs: Tensors, inputs: Tensors, opts: Any) -> Work:
        return self._work(self._run(Collective.all_to_all, [inputs], [outputs], opts), outputs)

    @_profiled("all_to_all")
    def all_to_all_single(
        self, output: Tensor, tensor: Tensor, out_splits: list[int], in_splits: list[int], opts: Any
    ) -> Work:
        rest = ("sum", None, 0, in_splits, out_splits)
        calls = self._run(Collective.all_to_all, [tensor], [output], opts, *rest)
        return self._work(calls, [output])

    def _timeout_of(self, opts: Any) -> timedelta:
        own: timedelta = opts.timeout
        return own if own >= _NO_TIME else self.timeout  # torch passes -1 ms for "not set".

    @_profiled("barrier")
    def barrier(self, opts: Any) -> Work:
        timeout = self._timeout_of(opts)
        if opts.asyncOp:
            # Without a timeout of its own, its time starts when the calls before it have ended.
            own = timeout if timeout == opts.timeout else None
            return self._work([self.communicator.barrier(own, async_op=True)], [])
        _barriers.barrier(self.communicator, timeout)
        self.calls_made += 1
        return self._finished

    @_profiled("monitored_barrier")
    def monitored_barrier(self, opts: Any, wait_all_ranks: bool) -> None:
        _barriers.monitored_barrier(self.communicator, self._timeout_of(opts), wait_all_ranks)

    @_profiled("send")
    def send(self, tensors: Tensors, destination: int, tag: int) -> Work:
        calls = [self.communicator.send(each, destination, tag, async_op=True) for each in tensors]
        return self._work(calls, tensors, in_turn=False)

    def _receive(self, tensors: Tensors, source: int | None, tag: int) -> Work:
        calls = [self.communicator.recv(each, source, tag, async_op=True) for each in tensors]
        return self._work(calls, tensors, in_turn=False)

    recv = _profiled("recv")(_receive)

    @_profiled("recvAnySource")
    def recv_anysource(self, tensors: Tensors, tag: int) -> Work:
        return self._receive(tensors, None, tag)


def _rooted(opts: Any) -> tuple[str, None, int]:
    return "sum", None, opts.rootRank


def _chain(lists: list[Tensors]) -> Tensors:
    return [tensor for tensors in lists for tensor in tensors]
