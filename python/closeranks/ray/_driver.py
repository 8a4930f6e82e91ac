"""Makes actors into ranks, and reports what kept them from joining."""

import contextlib
import inspect
import time
from collections.abc import Mapping, Sequence
from typing import Any

import ray
from ray.actor import ActorHandle
from ray.exceptions import RayActorError, RayError, RayTaskError
from ray.util.placement_group import PlacementGroup
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from closeranks._errors import Error, RankFailure, Timeout
from closeranks.ray._actor import id_of, join_here
from closeranks.ray._join_mailbox import JoinCall
from closeranks.ray._store import ask, start_store

# The ranks know best who is at fault, so the driver's deadline comes after theirs.
_SECONDS_TO_REPORT = 3


def join(
    actors: Sequence[Any],
    *,
    name: str = "default",
    timeout: float = 600,
    elastic: bool | None = None,
) -> None:
    """Form a communicator in which `actors[i]` is rank i. Each gets it from `communicator(name)`.

    The actors need no method for this, and join once they have finished the calls made so far.
    `timeout` and `elastic` are as in `closeranks.init`. Raises `RankFailure` if an actor dies,
    `Timeout` if one stays busy or unscheduled, and `Error` otherwise; `members` holds indices into
    `actors`.
    """
    _check_timeout(timeout)
    # Importing Ray Client's class would need gRPC. Its handles turn into real ones in a task.
    if actors and all(type(actor).__name__ == "ClientActorHandle" for actor in actors):
        task: Any = ray.remote(_join_for_client)
        placed = task.options(num_cpus=0, max_retries=0, scheduling_strategy="DEFAULT")
        if failure := ray.get(placed.remote(list(actors), name, timeout, elastic)):
            raise failure
        return
    if not all(isinstance(actor, ActorHandle) for actor in actors):
        raise TypeError("actors must hold Ray actor handles, as returned by Class.remote()")
    if not actors or len(set(actors)) != len(actors):
        raise ValueError("actors must hold at least one actor, and none twice")

    join_call = JoinCall(time.time_ns(), name, tuple(map(id_of, actors)))
    store = start_store()
    pending: dict[Any, int] = {}
    try:
        for rank, actor in enumerate(actors):
            # An actor that Ray has restarted is not the process that the others met.
            call = actor.__ray_call__.options(max_task_retries=0)
            pending[call.remote(join_here, store, rank, join_call, timeout, elastic)] = rank
        _await_ranks(pending, store, timeout)
    finally:
        _dismiss(pending, store)


def spawn(
    actor_class: Any,
    group: PlacementGroup,
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    name: str = "default",
    timeout: float = 600,
    elastic: bool | None = None,
) -> list[Any]:
    """Start an actor in each bundle of `group`, `join` them, and return them in that order.

    `actor_class` is a class under `@ray.remote`, or what its `options()` returns. Its constructor
    gets `args` and `kwargs`. Each actor takes all the resources of its bundle, whatever the options
    ask for. If they cannot join, they are killed.
    """
    _check_timeout(timeout)
    actor_class, options = _without_options(actor_class)
    actors = []
    try:
        for index, bundle in enumerate(group.bundle_specs):
            custom = dict(bundle)
            placement = {
                "num_cpus": custom.pop("CPU", 0),
                "num_gpus": custom.pop("GPU", 0),
                "memory": custom.pop("memory", None),
                "resources": custom,
                "scheduling_strategy": PlacementGroupSchedulingStrategy(group, index),
            }
            placed = actor_class.options(**options | placement)
            actors.append(placed.remote(*args, **(kwargs or {})))
        join(actors, name=name, timeout=timeout, elastic=elastic)
    except BaseException:
        for actor in actors:
            ray.kill(actor)
        raise
    return actors


def _without_options(actor_class: Any) -> tuple[Any, dict[str, Any]]:
    """What `options()` returns takes no more options, and keeps its own in a closure."""
    if hasattr(actor_class, "options"):
        return actor_class, {}
    if type(actor_class).__name__ != "ActorOptionWrapper":
        raise TypeError("actor_class must be a class under @ray.remote, or its options()")
    enclosed = inspect.getclosurevars(actor_class.remote).nonlocals
    return enclosed["actor_cls"], enclosed["updated_options"]


def _join_for_client(
    actors: list[Any], name: str, timeout: float, elastic: bool | None
) -> Exception | None:
    """Returns the error, since Ray would wrap a raised one in a type of its own."""
    try:
        join(actors, name=name, timeout=timeout, elastic=elastic)
    except (Error, ValueError) as error:
        return error
    return None


def _check_timeout(timeout: float) -> None:
    if not timeout > 0:
        raise ValueError(f"timeout is {timeout}, but must be a positive number of seconds")


def _await_ranks(pending: dict[Any, int], store: ActorHandle[Any], timeout: float) -> None:
    deadline = time.monotonic() + timeout + _SECONDS_TO_REPORT
    while pending and time.monotonic() < deadline:
        for call in ray.wait(list(pending), timeout=1)[0]:
            _check_outcome(call, pending.pop(call))
    if pending:
        waiting = set(pending.values())
        late = sorted(waiting - ask(store, "seal") or waiting)
        raise Timeout(
            f"init timed out after {timeout:g} s waiting for rank{'s' * (len(late) > 1)} "
            f"{', '.join(map(str, late))}: an actor cannot join while it is busy or unscheduled",
            late,
        )


def _check_outcome(call: Any, rank: int) -> None:
    try:
        failure = ray.get(call)
    except RayActorError as error:
        raise RankFailure(f"init failed: the actor of rank {rank} died: {error}", [rank]) from error
    except RayError as error:
        reason = error.cause if isinstance(error, RayTaskError) else error
        raise Error(f"init failed on rank {rank}: {reason}", [rank]) from error
    if failure is not None:
        raise failure


def _dismiss(pending: dict[Any, int], store: ActorHandle[Any]) -> None:
    """Frees the actors that are still waiting for the others, and ends the store."""
    try:
        if pending:
            with contextlib.suppress(Error):
                came = ask(store, "seal")
                calls = [call for call, rank in pending.items() if rank in came]
                if calls:
                    ray.wait(calls, num_returns=len(calls), timeout=_SECONDS_TO_REPORT)
    finally:
        ray.kill(store)
