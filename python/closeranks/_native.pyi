import enum
from collections.abc import Callable, Iterable
from datetime import timedelta
from typing import Any, Generic, Literal, Protocol, TypeAlias, TypedDict, TypeVar, overload

import numpy as np
import numpy.typing as npt

from closeranks._errors import Error

_Array = TypeVar("_Array")
_Result_co = TypeVar("_Result_co", covariant=True)
_Seconds: TypeAlias = float | timedelta | None
_Splits: TypeAlias = Iterable[int] | None

__version__: str
TRACER_VARIABLE: str

class _Stats(TypedDict):
    calls: int
    bytes: int
    waited: float

class Tracer:
    def __init__(self, path: bytes, most_spans: int, /) -> None: ...
    @property
    def name(self) -> str: ...
    def run(self, stop: int, /) -> str: ...

def last_algorithm(communicator: Communicator, /) -> str: ...
def ask_jobs(pids: list[int], with_calls: bool, /) -> tuple[list[bytes], int]: ...

class Work(Generic[_Result_co]):
    def wait(self, timeout: _Seconds = None) -> _Result_co: ...
    def done(self) -> bool: ...
    @property
    def output(self) -> Any: ...

class Communicator:
    @property
    def rank(self) -> int: ...
    @property
    def size(self) -> int: ...
    @property
    def members(self) -> list[int]: ...
    @property
    def epoch(self) -> int: ...
    @property
    def elastic(self) -> bool: ...
    @property
    def local_rank(self) -> int: ...
    @property
    def local_size(self) -> int: ...
    @property
    def node(self) -> int: ...
    @property
    def nodes(self) -> int: ...
    @overload
    def all_reduce(
        self,
        x: _Array,
        op: str = "sum",
        *,
        factor: float | None = None,
        out: _Array | None = None,
        wire: str | None = None,
        async_op: Literal[False] = False,
    ) -> _Array: ...
    @overload
    def all_reduce(
        self,
        x: _Array,
        op: str = "sum",
        *,
        factor: float | None = None,
        out: _Array | None = None,
        wire: str | None = None,
        async_op: Literal[True],
    ) -> Work[_Array]: ...
    @overload
    def reduce(
        self,
        x: _Array,
        root: int = 0,
        op: str = "sum",
        *,
        factor: float | None = None,
        out: _Array | None = None,
        async_op: Literal[False] = False,
    ) -> _Array | None: ...
    @overload
    def reduce(
        self,
        x: _Array,
        root: int = 0,
        op: str = "sum",
        *,
        factor: float | None = None,
        out: _Array | None = None,
        async_op: Literal[True],
    ) -> Work[_Array | None]: ...
    @overload
    def broadcast(
        self,
        x: _Array | None,
        root: int = 0,
        *,
        out: _Array | None = None,
        wire: str | None = None,
        async_op: Literal[False] = False,
    ) -> _Array: ...
    @overload
    def broadcast(
        self,
        x: _Array | None,
        root: int = 0,
        *,
        out: _Array | None = None,
        wire: str | None = None,
        async_op: Literal[True],
    ) -> Work[_Array]: ...
    @overload
    def all_gather(
        self,
        x: _Array,
        dim: int = 0,
        *,
        splits: _Splits = None,
        out: _Array | None = None,
        wire: str | None = None,
        async_op: Literal[False] = False,
    ) -> _Array: ...
    @overload
    def all_gather(
        self,
        x: _Array,
        dim: int = 0,
        *,
        splits: _Splits = None,
        out: _Array | None = None,
        wire: str | None = None,
        async_op: Literal[True],
    ) -> Work[_Array]: ...
    @overload
    def gather(
        self,
        x: _Array,
        root: int = 0,
        dim: int = 0,
        *,
        splits: _Splits = None,
        out: _Array | None = None,
        async_op: Literal[False] = False,
    ) -> _Array | None: ...
    @overload
    def gather(
        self,
        x: _Array,
        root: int = 0,
        dim: int = 0,
        *,
        splits: _Splits = None,
        out: _Array | None = None,
        async_op: Literal[True],
    ) -> Work[_Array | None]: ...
    @overload
    def scatter(
        self,
        x: _Array | None,
        root: int = 0,
        dim: int = 0,
        *,
        splits: _Splits = None,
        out: _Array | None = None,
        async_op: Literal[False] = False,
    ) -> _Array: ...
    @overload
    def scatter(
        self,
        x: _Array | None,
        root: int = 0,
        dim: int = 0,
        *,
        splits: _Splits = None,
        out: _Array | None = None,
        async_op: Literal[True],
    ) -> Work[_Array]: ...
    @overload
    def reduce_scatter(
        self,
        x: _Array,
        op: str = "sum",
        dim: int = 0,
        *,
        splits: _Splits = None,
        factor: float | None = None,
        out: _Array | None = None,
        wire: str | None = None,
        async_op: Literal[False] = False,
    ) -> _Array: ...
    @overload
    def reduce_scatter(
        self,
        x: _Array,
        op: str = "sum",
        dim: int = 0,
        *,
        splits: _Splits = None,
        factor: float | None = None,
        out: _Array | None = None,
        wire: str | None = None,
        async_op: Literal[True],
    ) -> Work[_Array]: ...
    @overload
    def all_to_all(
        self,
        x: _Array,
        dim: int = 0,
        *,
        send_splits: _Splits = None,
        recv_splits: _Splits = None,
        out: _Array | None = None,
        wire: str | None = None,
        async_op: Literal[False] = False,
    ) -> _Array: ...
    @overload
    def all_to_all(
        self,
        x: _Array,
        dim: int = 0,
        *,
        send_splits: _Splits = None,
        recv_splits: _Splits = None,
        out: _Array | None = None,
        wire: str | None = None,
        async_op: Literal[True],
    ) -> Work[_Array]: ...
    @overload
    def barrier(
        self,
        timeout: _Seconds = None,
        *,
        elastic_info: object = None,
        through: None = None,
        async_op: Literal[False] = False,
    ) -> None: ...
    @overload
    def barrier(
        self,
        timeout: _Seconds = None,
        *,
        elastic_info: object = None,
        through: _Array,
        async_op: Literal[False] = False,
    ) -> _Array: ...
    @overload
    def barrier(
        self,
        timeout: _Seconds = None,
        *,
        elastic_info: object = None,
        through: None = None,
        async_op: Literal[True],
    ) -> Work[None]: ...
    @overload
    def barrier(
        self,
        timeout: _Seconds = None,
        *,
        elastic_info: object = None,
        through: _Array,
        async_op: Literal[True],
    ) -> Work[_Array]: ...
    @overload
    def send(
        self, x: object, destination: int, tag: int = 0, *, async_op: Literal[False] = False
    ) -> None: ...
    @overload
    def send(
        self, x: object, destination: int, tag: int = 0, *, async_op: Literal[True]
    ) -> Work[None]: ...
    @overload
    def recv(
        self,
        out: object,
        source: int | None = None,
        tag: int = 0,
        *,
        async_op: Literal[False] = False,
    ) -> int: ...
    @overload
    def recv(
        self, out: object, source: int | None = None, tag: int = 0, *, async_op: Literal[True]
    ) -> Work[int]: ...
    @overload
    def split(self, color: int, key: int = 0) -> Communicator: ...
    @overload
    def split(self, color: int | None, key: int = 0) -> Communicator | None: ...
    def agree(self, flag: object) -> bool: ...
    def elastic_info(
        self, num_experts: int = 0, shared_expert_ranks: int = 0, *, exclude: Iterable[int] = ()
    ) -> npt.NDArray[np.int32]: ...
    def shrink(self, exclude: Iterable[int] = ()) -> Communicator: ...
    def grow(self, count: int = 0, timeout: _Seconds = None) -> Communicator: ...
    def interrupt(self) -> None: ...
    def hccl_comm_name(self, device: Any = "npu") -> str: ...
    def stats(self) -> _Stats: ...
    def close(self) -> None: ...
    def __enter__(self) -> Communicator: ...
    def __exit__(self, *exception: object) -> None: ...

class Batch:
    @property
    def rows(self) -> Any: ...
    @property
    def scales(self) -> Any: ...
    @property
    def local_experts(self) -> list[int]: ...
    @property
    def counts(self) -> Any: ...
    @property
    def load(self) -> Any: ...
    @property
    def dropped(self) -> Any: ...

class Experts:
    def __init__(
        self,
        comm: Communicator,
        num_experts: int,
        *,
        replicas: int | None = None,
        shared_experts: int = 0,
        shared_expert_ranks: int | None = None,
        placement: Iterable[Iterable[int]] | None = None,
    ) -> None: ...
    @overload
    def dispatch(
        self,
        x: object,
        expert_ids: object,
        *,
        mask: object = None,
        wire: str | None = None,
        keep_quantized: bool = False,
        drop_missing: bool = False,
        async_op: Literal[False] = False,
    ) -> Batch: ...
    @overload
    def dispatch(
        self,
        x: object,
        expert_ids: object,
        *,
        mask: object = None,
        wire: str | None = None,
        keep_quantized: bool = False,
        drop_missing: bool = False,
        async_op: Literal[True],
    ) -> Work[Batch]: ...
    @overload
    def combine(
        self,
        outputs: _Array,
        batch: Batch,
        weights: object,
        *,
        wire: str | None = None,
        async_op: Literal[False] = False,
    ) -> _Array: ...
    @overload
    def combine(
        self,
        outputs: _Array,
        batch: Batch,
        weights: object,
        *,
        wire: str | None = None,
        async_op: Literal[True],
    ) -> Work[_Array]: ...
    @property
    def placement(self) -> list[list[int]]: ...
    @property
    def local_experts(self) -> list[int]: ...
    def move_to(self, comm: Communicator) -> None: ...
    def rebalance(self) -> list[int]: ...
    def elastic_numbering(self, elastic_info: object) -> list[int]: ...

def refuse(experts: Experts, collective: Collective, reason: str, /) -> None: ...
def dispatch_again(
    experts: Experts, x: _Array, batch: Batch, wire: str | None = None
) -> _Array: ...
def combine_as_weighted(
    experts: Experts, outputs: _Array, batch: Batch, weights: object, wire: str | None = None
) -> _Array: ...
def experts_with_context(experts: Experts, context: str, /) -> Experts: ...
def communicator_of(experts: Experts, /) -> Communicator: ...
def check_wire(wire: str | None) -> None: ...
def without_rows(batch: Batch, /) -> Batch: ...
def column_of_rows(batch: Batch, /) -> Any: ...
def dropped_choices(batch: Batch, /) -> Any: ...

class _Store(Protocol):
    lost: bool
    def set(self, key: str, value: bytes) -> None: ...
    def get(self, key: str) -> bytes | None: ...

def join_job(timeout: _Seconds, elastic: bool | None = None) -> Communicator: ...
def join_by_callback(
    rank: int,
    size: int,
    all_gather: Callable[[bytes], object],
    timeout: _Seconds,
    elastic: bool | None = None,
) -> Communicator: ...
def join_through(
    store: _Store,
    rank: int,
    members: list[int],
    timeout: _Seconds,
    elastic: bool | None = None,
    parent: Communicator | None = None,
) -> Communicator: ...

class Services: ...  # while one is held, the process's threads and listeners keep running

def own_peer_info() -> bytes: ...  # valid while the process has a communicator or a Services
def join_by_peer_infos(
    peer_infos: list[bytes],
    members: list[int],
    name: int,
    timeout: _Seconds,
    elastic: bool | None = None,
    parent: Communicator | None = None,
) -> Communicator: ...
def join_as_newcomer(
    send_request: Callable[[bytes], object], timeout: _Seconds
) -> Communicator: ...
def join_requested() -> bool: ...
def keep_launch() -> None: ...
def hccl_of(communicator: Communicator, /) -> Any: ...
def set_hccl(communicator: Communicator, hccl: object, /) -> None: ...
def set_join_mailbox(
    communicator: Communicator, take_requests: Callable[[], list[bytes]], /
) -> None: ...
def latest(communicator: Communicator, /) -> Communicator: ...
def replace_gloo_requested() -> bool: ...
def note_gloo_replaced() -> None: ...
def set_rendezvous_host(host: str, /) -> None: ...
def rendezvous_host() -> str: ...
def supported_isas() -> list[str]: ...
def share_cpus(ranks: int, nodes: list[int | None], root: str) -> list[tuple[list[int], int]]: ...

class Origin(enum.Enum):
    launcher = ...
    rank = ...
    scheduler = ...

class AcceleratorHost:
    def __init__(
        self, environment: list[tuple[bytes, bytes]], python_path: list[bytes], root: str, /
    ) -> None: ...
    def describe(self) -> list[dict[str, Any]]: ...
    def chosen(self) -> str | None: ...
    def runtime_has_started(self) -> bool: ...
    def plan(
        self, origin: Origin, local_rank: int | None, local_size: int | None, hosts: int
    ) -> tuple[dict[str, str], int | None, list[str]]: ...

def describe_host(root: str, /) -> dict[str, Any]: ...
def describe_launch() -> tuple[str, int, int]: ...
def describe_store() -> tuple[str, int]: ...  # a TCP store's host, if certain, and port; else "", 0
def parse_seconds(text: str, /) -> float | None: ...
def check_settings() -> str: ...
def setting_names() -> list[str]: ...
def encode(x: _Array, format: str, saturate: bool, seed: int | None) -> _Array: ...
def decode(codes: _Array, format: str, dtype: str) -> _Array: ...
def quantize(
    x: _Array,
    format: str,
    scaling: str,
    target: float | None,
    assumed_amax: float,
    seed: int | None,
    block: Iterable[int] | None,
    scale_rounding: str | None,
) -> tuple[_Array, _Array, str, int, int, float]: ...
def dequantize(
    codes: _Array,
    scales: _Array,
    format: str,
    scaling: str,
    row_length: int,
    column_length: int | None,
    block: Iterable[int] | None,
    original_dtype: str,
    dtype: str,
) -> _Array: ...

class RankLayout:
    def __init__(self, choices: dict[str, Any], size: int, /) -> None: ...
    def partition_along(self, axes: str) -> int: ...
    def groups(self, partition: int, /) -> list[list[int]]: ...
    def grid(self, expert: bool, /) -> list[tuple[str, int]]: ...

def form_mesh(
    communicator: Communicator, choices: dict[str, Any], /
) -> tuple[RankLayout, list[Communicator]]: ...
def equal_share(length: int, communicator: Communicator, /) -> tuple[int, int]: ...
def check_storage(x: object, /) -> None: ...
def folded_shape(shape: list[int], ndim: int) -> list[int]: ...
def group_name(communicator: Communicator, /) -> str: ...

class Collective(enum.Enum):
    all_reduce = ...
    reduce = ...
    broadcast = ...
    all_gather = ...
    gather = ...
    scatter = ...
    reduce_scatter = ...
    all_to_all = ...
    barrier = ...
    init = ...
    split = ...
    agree = ...
    grow = ...
    dispatch = ...
    combine = ...
    rebalance = ...

def run_flat(
    communicator: Communicator,
    collective: Collective,
    input: object,
    output: object,
    async_op: bool,
    op: str = "sum",
    factor: float | None = None,
    root: int = 0,
    input_splits: list[int] | None = None,
    output_splits: list[int] | None = None,
    wire: str | None = None,
    timeout: _Seconds = None,
) -> Work[None] | None: ...
def run_batch(
    communicator: Communicator,
    collective: Collective,
    inputs: list[Any],
    outputs: list[Any],
    async_op: bool,
    op: str = "sum",
    factor: float | None = None,
    root: int = 0,
    timeout: _Seconds = None,
    reduce_together: bool = False,  # whether each output gets the reduction of all the results
) -> Work[None] | None: ...
def wait_for_collectives(communicator: Communicator, /) -> None: ...

class CompletionQueue:
    # Queues the promise when the call ends, and sets promise.watched. Does nothing if that is set.
    def watch(self, call: Work[Any], promise: object, /) -> None: ...
    def wake(self) -> None: ...  # queues None
    def get(self, seconds: float, /) -> Any: ...

def group_method(
    name: str,
    general: Callable[..., Any],  # takes the calls that are not common
    count: int,  # of the arguments
    options_type: type,
    collective: Collective,
    listed: bool,  # whether the operands are lists, with an entry for each call
    coalesced: bool,  # whether there may be several entries
    none_for_all: bool,  # whether any caller's blocking call may return None
    torch_globals: dict[str, Any],  # of the functions that need no Work from a blocking call
    watchers: tuple[Callable[[], object], ...],  # true if a call must pass the dispatcher
    async_watchers: tuple[Callable[[], object], ...],
    sum: object,
    reduction_of: Callable[[Any], tuple[str, float | None]],
) -> Callable[..., Any]: ...
def set_timeout(communicator: Communicator, timeout: float | timedelta, /) -> None: ...
def abort(communicator: Communicator, /) -> None: ...
def hosts(communicator: Communicator, /) -> list[int]: ...
def fault(communicator: Communicator, /) -> Error | None: ...
def xla_handler() -> object: ...
def xla_plan(
    call: object, shape: tuple[int, ...], dtype: str, item_size: int, /
) -> tuple[list[int], list[int]]: ...
def serial_number(communicator: Communicator, /) -> int: ...
def xla_is_open(number: int, /) -> bool: ...
def xla_set_waiter(waiter: Callable[[int, bool], None], /) -> None: ...
def with_context(communicator: Communicator, context: str, /) -> Communicator: ...
def xla_share_threads() -> None: ...
def xla_interrupt() -> None: ...

_TensorMeta: TypeAlias = tuple[tuple[int, ...], str, int]

class DeviceCall:
    def __init__(
        self,
        communicator: Communicator,
        collective: Collective,
        device: str,
        x: _TensorMeta,
        out: _TensorMeta | None,
        options: dict[str, Any],
    ) -> None: ...
    @overload
    def check(self, communicator: Communicator, async_op: Literal[True], /) -> Work[None]: ...
    @overload
    def check(self, communicator: Communicator, async_op: bool, /) -> Work[None] | None: ...
    def start_staged(self, communicator: Communicator, x: Any, out: Any, /) -> Work[None]: ...
    name: str
    dtype: str
    item_size: int
    input_shape: list[int]
    output_shape: list[int]
    op: str
    factor: float
    wire: str
    root: int
    dim: int
    sent: list[int]
    received: list[int]
    largest_piece: int

def device_context(communicator: Communicator, /) -> Any: ...
def set_device_context(communicator: Communicator, lane: object, /) -> None: ...
def borrow_cpu_memory(allowed: bool, /) -> None: ...
def reject_call(
    communicator: Communicator, collective: Collective, reason: str, async_op: bool, /
) -> None: ...
def share_faults(outer: Communicator, inner: Communicator, needed_by: str, /) -> bool: ...
def report_backend_timeout(communicator: Communicator, during: str, /) -> None: ...
def report_own_fault(communicator: Communicator, what: str, /) -> None: ...
def is_closed(communicator: Communicator, /) -> bool: ...
def timeout_of(communicator: Communicator, /) -> float: ...
