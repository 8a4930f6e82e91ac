"""The part of the c10d Backend that turns each of torch's calls into a native one."""

import functools
import threading
from collections.abc import Callable
from datetime import timedelta
from typing import TYPE_CHECKING, Any, NoReturn, ParamSpec, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C import _distributed_c10d as c10d

from closeranks import _native
from closeranks._native import Collective, run_batch, run_flat
from closeranks.torch import _barriers, _checks
from closeranks.torch._sparse import all_reduce_sparse
from closeranks.torch._version import HAS_PYTHON_BACKENDS
from closeranks.torch._work import Transfer, Work

P = ParamSpec("P")
R = TypeVar("R")
Tensors = list[Tensor]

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
    if op == _SUM:  # Five times as fast as the lookup below.
        return "sum", None
    kind = op.op
    if name := _OPS.get(kind):
        return name, None
    return ("premul_sum", op.factor) if kind.name == "PREMUL_SUM" else (kind.name, None)


def _entry(label: str) -> Callable[[Callable[P, R]], Callable[P, R]]:
    """Show the method to the profiler, and let it take the short forms that torch's own takes."""

    def decorate(method: Callable[P, R]) -> Callable[P, R]:
        names = method.__code__.co_varnames[: method.__code__.co_argcount]
        options_at = names.index("opts") if "opts" in names else 0

        @functools.wraps(method)
        def call(*args: P.args, **kwargs: P.kwargs) -> R:
            if (
                kwargs
                or len(args) != len(names)
                or (options_at and not hasattr(args[options_at], "asyncOp"))
            ):
                # torch's binding fills in the options, and comes back here.
                result: R = getattr(c10d.Backend, method.__name__)(*args, **kwargs)
                return result
            if not profiling():
                return method(*args, **kwargs)
            with torch.profiler.record_function(f"closeranks:{label}"):
                return method(*args, **kwargs)

        return call

    return decorate


if TYPE_CHECKING or HAS_PYTHON_BACKENDS:  # noqa: SIM108 (mypy needs the statement)
    _Base = c10d.Backend
else:
    _Base = object


class Calls(_Base):
    def __init__(self, rank: int, size: int, timeout: timedelta) -> None:
        if HAS_PYTHON_BACKENDS:
            super().__init__(rank, size)
        self._rank, self._size = rank, size
        # None in a group that is shared with another backend, whose members we cannot change.
        self.group: Callable[[], Any] = lambda: None
        self.calls_made = 0
        self.latest = threading.local()
        self.timeout = timeout
        # Making a Work takes longer than a barrier.
        self._finished = Work(None, [])

    @functools.cached_property
    def communicator(self) -> _native.Communicator:
        raise RuntimeError(
            "a group made with enable_reconfigure needs _reconfigure before any call"
        )

    def _work(self, call: _native.Work[Any] | None, outputs: list[Any]) -> Work:
        """`call` is None for a blocking call."""
        self.calls_made += 1
        return self._record(Work(call, outputs[:], self.communicator, self.group))

    def _record(self, work: Work) -> Work:
        if (works := vars(self.latest).get("works")) is not None:
            works.append(work)
        return work

    def _work_of(self, call: _native.Work[None], outputs: Any) -> Work:
        """For a call that the group's native method has started, given its first argument."""
        return self._work(call, _as_gloo_yields(outputs) if type(outputs) is list else [outputs])

    def _refuse(self, collective: Collective, opts: Any, fault: str) -> NoReturn:
        """Raise here, and make the other ranks raise Mismatch in the same call."""
        _native.reject_call(self.communicator, collective, fault, opts.asyncOp)
        raise _checks.InvalidArgument(f"{collective.name}: {fault}")

    def _own_timeout(self, collective: Collective, opts: Any) -> timedelta | None:
        """The call's timeout, if set. Refuses `config`, which most options have as well."""
        if config := getattr(opts, "config", None):
            self._refuse(collective, opts, f"closeranks has no config, but got {list(config)}")
        return _timeout_of(opts)

    def _run(
        self, kind: Collective, source: Any, target: Any, opts: Any, *op: Any, **more: Any
    ) -> Any:
        """Each operand is a tensor, a list with one for each rank, or None."""
        more["timeout"] = self._own_timeout(kind, opts)
        return run_flat(self.communicator, kind, source, target, opts.asyncOp, *op, **more)

    def _run_all(
        self, kind: Collective, inputs: Any, outputs: Any, opts: Any, *op: Any, **more: Any
    ) -> Any:
        """One native call for each pair of input and output."""
        if not inputs:
            self._refuse(kind, opts, "requires non-empty tensor list")
        more["timeout"] = self._own_timeout(kind, opts)
        return run_batch(self.communicator, kind, inputs, outputs, opts.asyncOp, *op, **more)

    @_entry("all_reduce")
    def allreduce(self, tensors: Tensors, opts: Any) -> Work:
        """Each tensor gets the reduction of all tensors of all ranks."""
        kind, reduction = Collective.all_reduce, reduction_of(opts)
        if len(tensors) == 1 and not tensors[0].is_sparse:
            return self._work(self._run(kind, tensors[0], tensors[0], opts, *reduction), tensors)
        if fault := _checks.unlike(tensors):
            self._refuse(kind, opts, fault)
        if not tensors[0].is_sparse:
            call = self._run_all(kind, tensors, tensors, opts, *reduction, reduce_together=True)
            return self._work(call, tensors)
        if len(tensors) > 1 and reduction[0] != "sum":
            self._refuse(kind, opts, "unsupported reduction operation for several sparse tensors")
        timeout = self._own_timeout(kind, opts)
        all_reduce_sparse(self.communicator, tensors[0], *reduction, timeout, tensors[1:])
        return self._work(None, tensors)

    allreduce_sparse = allreduce

    @_entry("all_reduce")
    def allreduce_coalesced(self, tensors: Tensors, opts: Any) -> Work:
        call = self._run_all(Collective.all_reduce, tensors, tensors, opts, *reduction_of(opts))
        return self._work(call, tensors)

    @_entry("reduce")
    def reduce(self, tensors: Tensors, opts: Any) -> Work:
        if fault := _checks.unfit_root(opts, self._size, tensors) or _checks.not_single(tensors):
            self._refuse(Collective.reduce, opts, fault)
        rest = (*reduction_of(opts), opts.rootRank)
        call = self._run(Collective.reduce, tensors[0], tensors[0], opts, *rest)
        return self._work(call, tensors)

    @_entry("broadcast")
    def broadcast(self, tensors: Tensors, opts: Any) -> Work:
        """Each tensor gets the values of the root's rootTensor."""
        kind = Collective.broadcast
        if fault := _checks.unfit_root(opts, self._size, tensors) or _checks.unlike(tensors):
            self._refuse(kind, opts, fault)
        if len(tensors) == 1:
            call = self._run(kind, tensors[0], tensors[0], opts, root=opts.rootRank)
        else:
            is_root = opts.rootRank == self._rank
            inputs = [tensors[opts.rootTensor]] * len(tensors) if is_root else tensors
            call = self._run_all(kind, inputs, tensors, opts, root=opts.rootRank)
        return self._work(call, tensors)

    @_entry("all_gather")
    def allgather(self, outputs: list[Tensors], inputs: Tensors, opts: Any) -> Work:
        kind, count = Collective.all_gather, len(inputs)
        if fault := _checks.unfit_for_all_gather(outputs, inputs, self._size):
            self._refuse(kind, opts, fault)
        if count == 1:
            call = self._run(kind, inputs[0], outputs[0], opts)
        else:
            pieces = [output[index::count] for output in outputs for index in range(count)]
            call = self._run_all(kind, inputs * count, pieces, opts)
        return self._work(call, _as_gloo_yields(outputs))

    @_entry("all_gather")
    def allgather_coalesced(self, by_rank: list[Tensors], inputs: Tensors, opts: Any) -> Work:
        if fault := _checks.unfit_by_rank(by_rank, inputs, self._size):
            self._refuse(Collective.all_gather, opts, fault)
        outputs = [list(column) for column in zip(*by_rank, strict=True)]
        call = self._run_all(Collective.all_gather, inputs, outputs, opts)
        return self._work(call, _as_gloo_yields(by_rank))

    @_entry("all_gather")
    def all_gather_single_coalesced(self, outputs: Tensors, inputs: Tensors, opts: Any) -> Work:
        return self._work(self._run_all(Collective.all_gather, inputs, outputs, opts), outputs)

    @_entry("all_gather")
    def all_gather_single(self, output: Tensor, tensor: Tensor, opts: Any) -> Work:
        return self._work(self._run(Collective.all_gather, tensor, output, opts), [output])

    @_entry("gather")
    def gather(self, outputs: list[Tensors], inputs: Tensors, opts: Any) -> Work:
        is_root = opts.rootRank == self._rank
        if fault := (
            _checks.unfit_root(opts, self._size)
            or _checks.not_single(inputs, "input tensor")
            or _checks.unfit_pieces(outputs, "output", is_root, self._size)
        ):
            self._refuse(Collective.gather, opts, fault)
        pieces = outputs[0] if is_root else None
        call = self._run(Collective.gather, inputs[0], pieces, opts, root=opts.rootRank)
        return self._work(call, pieces or [])

    @_entry("gather")
    def gather_single(self, output: Tensor, tensor: Tensor, opts: Any) -> Work:
        call = self._run(Collective.gather, tensor, output, opts, root=opts.rootRank)
        return self._work(call, [output])

    @_entry("scatter")
    def scatter(self, outputs: Tensors, inputs: list[Tensors], opts: Any) -> Work:
        is_root = opts.rootRank == self._rank
        if fault := (
            _checks.unfit_root(opts, self._size)
            or _checks.not_single(outputs, "output tensor")
            or _checks.unfit_pieces(inputs, "input", is_root, self._size)
        ):
            self._refuse(Collective.scatter, opts, fault)
        pieces = inputs[0] if is_root else None
        call = self._run(Collective.scatter, pieces, outputs[0], opts, root=opts.rootRank)
        return self._work(call, outputs)

    @_entry("reduce_scatter")
    def reduce_scatter(self, outputs: Tensors, inputs: list[Tensors], opts: Any) -> Work:
        kind = Collective.reduce_scatter
        if fault := _checks.not_single(outputs, "output") or _checks.not_single(inputs, "input"):
            self._refuse(kind, opts, fault)
        call = self._run(kind, inputs[0], outputs[0], opts, *reduction_of(opts))
        return self._work(call, outputs)

    @_entry("reduce_scatter")
    def reduce_scatter_single_coalesced(self, outputs: Tensors, inputs: Tensors, opts: Any) -> Work:
        call = self._run_all(Collective.reduce_scatter, inputs, outputs, opts, *reduction_of(opts))
        return self._work(call, outputs)

    @_entry("reduce_scatter")
    def reduce_scatter_single(self, output: Tensor, tensor: Tensor, opts: Any) -> Work:
        call = self._run(Collective.reduce_scatter, tensor, output, opts, *reduction_of(opts))
        return self._work(call, [output])

    @_entry("all_to_all")
    def alltoall(self, outputs: Tensors, inputs: Tensors, opts: Any) -> Work:
        return self._work(self._run(Collective.all_to_all, inputs, outputs, opts), outputs)

    @_entry("all_to_all")
    def all_to_all_single(
        self, output: Tensor, tensor: Tensor, out_splits: list[int], in_splits: list[int], opts: Any
    ) -> Work:
        splits = {"input_splits": in_splits, "output_splits": out_splits}
        call = self._run(Collective.all_to_all, tensor, output, opts, **splits)
        return self._work(call, [output])

    @_entry("barrier")
    def barrier(self, opts: Any) -> Work:
        own = _timeout_of(opts)
        if opts.asyncOp:
            # Without a timeout of its own, its time starts when the calls before it have ended.
            return self._work(self.communicator.barrier(own, async_op=True), [])
        _barriers.barrier(self.communicator, self.timeout if own is None else own)
        self.calls_made += 1
        return self._finished

    @_entry("monitored_barrier")
    def monitored_barrier(self, opts: Any, wait_all_ranks: bool) -> None:
        own = _timeout_of(opts)
        timeout = self.timeout if own is None else own
        _barriers.monitored_barrier(self.communicator, timeout, wait_all_ranks)

    def _transfer(self, start: Any, tensors: Tensors, peer: int | None, tag: int) -> Work:
        if fault := _checks.not_single(tensors):
            raise _checks.InvalidArgument(f"{start.__name__}: {fault}")
        call = start(tensors[0], peer, tag, async_op=True)
        return self._record(Transfer(call, tensors, self.communicator))

    @_entry("send")
    def send(self, tensors: Tensors, destination: int, tag: int) -> Work:
        return self._transfer(self.communicator.send, tensors, destination, tag)

    @_entry("recv")
    def recv(self, tensors: Tensors, source: int, tag: int) -> Work:
        return self._transfer(self.communicator.recv, tensors, source, tag)

    @_entry("recvAnySource")
    def recv_anysource(self, tensors: Tensors, tag: int) -> Work:
        return self._transfer(self.communicator.recv, tensors, None, tag)


def _timeout_of(opts: Any) -> timedelta | None:
    own: timedelta = opts.timeout
    return own if own >= _NO_TIME else None  # torch passes -1 ms for "not set".


def _as_gloo_yields(outputs: list[Any]) -> list[Any]:
    """A future holds a list of lists only if there are several."""
    return outputs[0] if len(outputs) == 1 and type(outputs[0]) is list else outputs
