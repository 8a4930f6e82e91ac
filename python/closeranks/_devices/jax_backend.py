"""JAX arrays on a device, and XLA's collectives over one device of each rank."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax._src.distributed import global_state

from closeranks._devices.backend import (
    DeviceBackend,
    DeviceInfo,
    Function,
    Operands,
    Result,
    fallback_reason_for_reduction,
)
from closeranks._devices.identities import by_gpu_index
from closeranks._native import Communicator, DeviceCall

_AXIS = "ranks"
_REDUCTIONS: dict[str, Any] = {"sum": jax.lax.psum, "min": jax.lax.pmin, "max": jax.lax.pmax}
_REDUCED_DTYPES = {"float32", "bfloat16", "float16", "float64", "int32", "uint32", "int64"}
# A TPU chip has one process at a time, and each process has CPU devices of its own.
_UNSHARED_PLATFORMS = {"cpu", "tpu"}


class JaxOperands(Operands):
    def __init__(self, x: Any, out: Any) -> None:
        if isinstance(x, jax.core.Tracer):
            raise TypeError(
                "x is traced; under jit, grad, vmap or scan use closeranks.jax on the CPU, and "
                "jax.lax's collectives elsewhere"
            )
        if out is not None:
            raise ValueError("a JAX array cannot be written, so out must be None")
        if len(x.devices()) != 1:
            raise ValueError(
                f"x is spread over {len(x.devices())} devices; pass this rank's part, such as "
                "x.addressable_data(0)"
            )
        if jnp.issubdtype(x.dtype, jax.dtypes.extended) or jax.dtypes.itemsize_bits(x.dtype) % 8:
            raise TypeError(f"x has the dtype {x.dtype}, whose elements are not plain bytes")
        (self.device,) = x.devices()
        self.kind = f"JAX {self.device.platform}"
        # This commits it to its device, and raises if it has been deleted or donated.
        self._input = jax.device_put(x, self.device)

    @staticmethod
    def platform_of(array: Any) -> str | None:
        if isinstance(array, jax.core.Tracer):
            return "traced"  # So that it gets here, and is refused with advice.
        return str(next(iter(array.sharding.device_set)).platform)

    @staticmethod
    def meta(array: Any) -> tuple[tuple[int, ...], str, int]:
        return array.shape, array.dtype.name, array.dtype.itemsize

    def make_backend(self, comm: Communicator) -> DeviceBackend:
        return JaxBackend(comm, self.device)

    def compute(self, function: Callable[[Any], Result]) -> Result:
        with self._keeping_dtype():
            result: Result = jax.block_until_ready(function(self._input))  # type: ignore[no-untyped-call]
            return result

    def host_bytes(self) -> Any:
        return np.ascontiguousarray(self._input).reshape(-1).view(np.uint8)

    def from_host_bytes(self, data: Any, shape: list[int]) -> Any:
        return data.view(self._input.dtype).reshape(shape)

    def deliver(self, result: Any) -> None:
        with self._keeping_dtype():
            self.output = jax.device_put(result, self.device)

    def _keeping_dtype(self) -> contextlib.AbstractContextManager[Any]:
        # The caller may have allowed 64 bits for its own thread only.
        wide = self._input.dtype.itemsize >= 8
        return jax.enable_x64(True) if wide else contextlib.nullcontext()


def _moving_bits(collective: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """Every platform moves unsigned integers, and adding zeros to them changes no bit."""

    def move(x: Any) -> Any:
        if jnp.iscomplexobj(x):
            # view() would join the parts by arithmetic, which spoils Inf and -0.
            parts = move(jnp.stack([x.real, x.imag], 1).reshape(-1))
            return jax.lax.complex(parts[0::2], parts[1::2])
        return collective(x.view(f"uint{8 * min(x.dtype.itemsize, 4)}")).view(x.dtype)

    return move


def _program(name: str, detail: Any) -> Callable[[Any], Any]:
    """What each device runs."""

    def reduce_scatter(x: Any) -> Any:
        if detail == "sum":
            return jax.lax.psum_scatter(x, _AXIS, tiled=True)  # type: ignore[no-untyped-call]
        pieces = _REDUCTIONS[detail](x, _AXIS).reshape(jax.lax.axis_size(_AXIS), -1)
        return pieces[jax.lax.axis_index(_AXIS)]

    def from_root(x: Any) -> Any:
        return _REDUCTIONS["sum"](jnp.where(jax.lax.axis_index(_AXIS) == detail, x, 0), _AXIS)

    lax: Any = jax.lax
    programs: dict[str, Callable[[Any], Any]] = {
        "all_reduce": lambda x: _REDUCTIONS[detail](x, _AXIS),
        "reduce_scatter": reduce_scatter,
        "all_gather": _moving_bits(lambda x: lax.all_gather(x, _AXIS, tiled=True)),
        "broadcast": _moving_bits(from_root),
        "all_to_all": _moving_bits(lambda x: lax.all_to_all(x, _AXIS, 0, 0, tiled=True)),
    }
    return programs[name]


class JaxBackend(DeviceBackend):
    name = "XLA"
    library = jnp

    def __init__(self, comm: Communicator, device: Any) -> None:
        super().__init__(comm)
        self._device = device
        self._compiled: dict[Any, Any] = {}
        # Two processes on one GPU each have an id of their own for it.
        identity = (
            str(comm.rank)
            if device.platform in _UNSHARED_PLATFORMS
            else by_gpu_index(comm, device.local_hardware_id)
        )
        self.device_info = {
            "device": identity,
            "fallback_reason": "",
            "id": device.id,
            "runtime": global_state.coordinator_address,
        }
        if comm.size > 1 and jax.process_count(device.platform) == 1:
            self.device_info["fallback_reason"] = "jax.distributed is not initialised"
        elif device.platform == "tpu" and jax.process_count("tpu") != comm.size:
            self.device_info["fallback_reason"] = (
                "the communicator has only a part of the TPU slice"
            )

    def fallback_reason_among(self, device_infos: list[DeviceInfo]) -> str:
        shared = len({device_info["runtime"] for device_info in device_infos}) == 1
        return "" if shared else "the ranks have different JAX coordinators"

    def fallback_reason_for(self, call: DeviceCall) -> str:
        if call.name not in ("all_reduce", "reduce_scatter"):
            return ""
        return fallback_reason_for_reduction(call, self.name, set(_REDUCTIONS), _REDUCED_DTYPES)

    def connect(self, device_infos: list[DeviceInfo]) -> None:
        devices: list[Any] = jax.devices(self._device.platform)
        by_id = {device.id: device for device in devices}
        self._mesh = jax.sharding.Mesh(
            np.array([by_id[device_info["id"]] for device_info in device_infos]), (_AXIS,)
        )

    def abort(self) -> None:
        # XLA offers no way to cancel a program.
        self._compiled = {}

    def _run(self, name: str, x: Any, detail: Any = None) -> Any:
        spec = jax.sharding.PartitionSpec(_AXIS)  # type: ignore[no-untyped-call]
        if (program := self._compiled.get((name, detail))) is None:
            mapped = jax.shard_map(
                _program(name, detail),
                mesh=self._mesh,
                in_specs=spec,
                out_specs=spec,
                check_vma=False,
            )
            program = self._compiled[name, detail] = jax.jit(mapped)
        whole = jax.make_array_from_single_device_arrays(
            (x.size * self.size,),
            jax.sharding.NamedSharding(self._mesh, spec),
            [jax.device_put(x, self._device)],
        )
        # A rank that keeps none of the result must still wait for its part in the program.
        return program(whole).addressable_data(0).block_until_ready()

    def all_reduce(self, x: Any, op: str) -> Any:
        return self._run("all_reduce", x, op)

    def reduce_scatter(self, x: Any, op: str) -> Any:
        return self._run("reduce_scatter", x, op)

    def all_gather(self, x: Any) -> Any:
        return self._run("all_gather", x)

    def broadcast(self, x: Any, root: int) -> Any:
        return self._run("broadcast", x, root)

    def all_to_all(self, x: Any, sent: list[int], received: list[int]) -> Any:
        return self._run("all_to_all", x)

    def compiled(self, step: Function) -> Function:
        if (jitted := self._compiled.get(step)) is None:
            bound = jax.jit(functools.partial(step, self), static_argnums=0)
            jitted = self._compiled[step] = lambda _, *arguments: bound(*arguments)
        return cast(Function, jitted)

    def cast(self, x: Any, dtype: str) -> Any:
        return x.astype(dtype)

    def divide(self, x: Any, divisor: Any) -> Any:
        # XLA would multiply by the reciprocal of what it sees to be a broadcast.
        barrier: Any = jax.lax.optimization_barrier
        return x / barrier(jnp.broadcast_to(divisor, x.shape))

    def padded(self, x: Any, length: int) -> Any:
        return jnp.concatenate([x, jnp.zeros(length - x.size, x.dtype)])

    def constant(self, values: Any) -> Any:
        return jax.device_put(values, self._device)
