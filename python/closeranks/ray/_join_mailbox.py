"""The Ray actor that holds newcomers' join requests for running communicators.

Whichever actor needs the mailbox starts it, and it dies with that actor. Nothing is lost then,
since members register again at each grow(), and newcomers repeat their requests.
"""

import time
from typing import Any, NamedTuple

import ray
from ray.actor import ActorHandle
from ray.exceptions import GetTimeoutError, RayActorError

_SECONDS_TO_ANSWER = 1
_SECONDS_TO_KEEP_A_REQUEST = 2


class JoinCall(NamedTuple):
    """The call of join() that a communicator descends from."""

    time_ns: int
    name: str
    actor_ids: tuple[str, ...]


class _JoinMailbox:
    def __init__(self) -> None:
        self._join_calls: dict[tuple[str, str], JoinCall] = {}
        self._requests: dict[JoinCall, dict[bytes, float]] = {}

    def find(self, name: str, actor_id: str) -> JoinCall | None:
        return self._join_calls.get((name, actor_id))

    def put(self, join_call: JoinCall, peer_info: bytes) -> None:
        self._requests.setdefault(join_call, {})[peer_info] = time.monotonic()

    def take(self, join_call: JoinCall) -> list[bytes]:
        for actor_id in join_call.actor_ids:
            # A later join() under the same name supersedes an earlier one.
            key = (join_call.name, actor_id)
            self._join_calls[key] = max(join_call, self._join_calls.get(key, join_call))
        oldest = time.monotonic() - _SECONDS_TO_KEEP_A_REQUEST
        return [info for info, when in self._requests.pop(join_call, {}).items() if when > oldest]


_mailbox: ActorHandle[Any] | None = None


def _ask(method: str, *arguments: object) -> Any:
    """None while the mailbox is starting or gone."""
    global _mailbox
    if _mailbox is None:
        actor_class: Any = ray.remote(_JoinMailbox)
        try:
            _mailbox = actor_class.options(
                name="closeranks-join-mailbox",
                get_if_exists=True,
                num_cpus=0,
                scheduling_strategy="DEFAULT",
            ).remote()
        except ValueError:  # the one that held the name has just died
            return None
    try:
        return ray.get(getattr(_mailbox, method).remote(*arguments), timeout=_SECONDS_TO_ANSWER)
    except RayActorError:
        _mailbox = None
    except GetTimeoutError:
        pass
    return None


def take_join_requests(join_call: JoinCall) -> list[bytes]:
    return _ask("take", join_call) or []


class JoinClient:
    """A newcomer's way into the communicator that `actor_id` was joined to under `name`."""

    def __init__(self, name: str, actor_id: str) -> None:
        self._wanted = (name, actor_id)
        self._join_call: JoinCall | None = None

    def send_request(self, peer_info: bytes) -> None:
        # A newcomer must know the JoinCall before it is admitted, since it may admit others.
        self._join_call = self._join_call or _ask("find", *self._wanted)
        if self._join_call:
            _ask("put", self._join_call, peer_info)

    def take_join_requests(self) -> list[bytes]:
        assert self._join_call is not None
        return take_join_requests(self._join_call)
