"""What a framework supplies: one call's arrays, and the backend that moves them."""

import abc
import dataclasses
from collections.abc import Callable
from typing import Any, TypeVar

from closeranks._native import Communicator, DeviceCall

Result = TypeVar("Result")
Function = TypeVar("Function", bound=Callable[..., Any])
# What a rank tells the others of its device. Each has "device", which names it across the job,
# and "fallback_reason", which is empty unless this rank can use no backend.
DeviceInfo = dict[str, Any]


class DeviceBackend(abc.ABC):
    """A vendor's collectives over the ranks of one communicator.

    They take flat arrays, leave them as they are, and return new ones. They may block for good if
    a rank dies, so they run on a thread that nobody depends on.
    """

    name: str
    device_info: DeviceInfo
    # The framework's module, for the functions that torch and jax.numpy have in common.
    library: Any
    # Whether all_to_all takes pieces of different lengths.
    takes_splits = False

    def __init__(self, comm: Communicator) -> None:
        self.rank, self.size = comm.rank, comm.size
        self.codecs: dict[str, Any] = {}

    def fallback_reason_among(self, device_infos: list[DeviceInfo]) -> str:
        """Why the backend cannot connect these devices, or "". All ranks must agree."""
        return ""

    @abc.abstractmethod
    def fallback_reason_for(self, call: DeviceCall) -> str:
        """Why the backend cannot run the call, or "". Only checked arguments may decide that."""

    def variables_to_connect(self) -> dict[str, str]:
        """What the environment must hold while connect() runs."""
        return {}

    @abc.abstractmethod
    def connect(self, device_infos: list[DeviceInfo]) -> None: ...

    def take_store_keys(self) -> dict[str, str]:
        """While connect() runs on another thread: the store keys that it has set."""
        return {}

    def add_store_keys(self, keys: dict[str, str]) -> None:  # noqa: B027
        pass

    def abort(self) -> None:  # noqa: B027
        """Ends what is running, if it can, and frees the backend's resources."""

    def verify(self) -> None:  # noqa: B027
        """Raises unless the calls that the device has finished went well."""

    @abc.abstractmethod
    def all_reduce(self, x: Any, op: str) -> Any: ...

    @abc.abstractmethod
    def reduce_scatter(self, x: Any, op: str) -> Any: ...

    @abc.abstractmethod
    def all_gather(self, x: Any) -> Any: ...

    @abc.abstractmethod
    def broadcast(self, x: Any, root: int) -> Any: ...

    @abc.abstractmethod
    def all_to_all(self, x: Any, sent: list[int], received: list[int]) -> Any:
        """The lists count elements, and are empty for equal pieces."""

    def compiled(self, step: Function) -> Function:
        """A local step, whose arguments are this backend, something hashable, and arrays."""
        return step

    @abc.abstractmethod
    def cast(self, x: Any, dtype: str) -> Any: ...

    def divide(self, x: Any, divisor: Any) -> Any:
        """Correctly rounded."""
        return x / divisor

    @abc.abstractmethod
    def padded(self, x: Any, length: int) -> Any:
        """A flat array, followed by zeros."""

    @abc.abstractmethod
    def constant(self, values: Any) -> Any:
        """A NumPy array, on the device."""


class Operands(abc.ABC):
    """One call's input and output. It is made on the caller's thread."""

    # The framework and platform, which all ranks must have in common.
    kind: str
    device: Any
    output: Any = None
    # Whether the caller may go on while the call runs.
    may_overlap = True

    @abc.abstractmethod
    def __init__(self, x: Any, out: Any) -> None: ...

    @staticmethod
    @abc.abstractmethod
    def platform_of(array: Any) -> str | None:
        """None for an array that does not simply hold its values."""

    @staticmethod
    @abc.abstractmethod
    def meta(array: Any) -> tuple[tuple[int, ...], str, int]:
        """The array's shape, the name of its dtype, and the bytes of an element."""

    def provide_output(self, shape: list[int]) -> None:  # noqa: B027
        pass

    @abc.abstractmethod
    def make_backend(self, comm: Communicator) -> DeviceBackend: ...

    @abc.abstractmethod
    def compute(self, function: Callable[[Any], Result]) -> Result:
        """Applies `function` to the input, once ready, and waits until the device has finished."""

    @abc.abstractmethod
    def host_bytes(self) -> Any:
        """A copy of the input, as a flat NumPy array of bytes."""

    @abc.abstractmethod
    def from_host_bytes(self, data: Any, shape: list[int]) -> Any: ...

    @abc.abstractmethod
    def deliver(self, result: Any) -> None:
        """Makes the output hold the result."""


@dataclasses.dataclass
class BackendChoice:
    """How the ranks have agreed to move arrays of one kind."""

    backend: DeviceBackend
    device: Any
    # If not empty: why the backend is not used at all.
    fallback_reason: str

    def fallback_reason_for(self, call: DeviceCall) -> str:
        if self.fallback_reason:
            return self.fallback_reason
        if call.wire != "none" and call.name not in ("all_gather", "broadcast"):
            return f"no device backend runs {call.name} in 8 bits"
        return self.backend.fallback_reason_for(call)

    def require_own_device(self, operands: Operands) -> None:
        if not self.fallback_reason and operands.device != self.device:
            raise ValueError(f"x is on {operands.device}, but this communicator uses {self.device}")


def fallback_reason_for_reduction(
    call: DeviceCall, backend: str, ops: set[str], dtypes: set[str]
) -> str:
    """Sums, with a multiplication before or a division after, give floats two more operators."""
    derived = call.op in ("avg", "premul_sum") and "float" in call.dtype
    if call.dtype in dtypes and (call.op in ops or derived):
        return ""
    return f"{backend} has no {call.op!r} of {call.dtype}"
