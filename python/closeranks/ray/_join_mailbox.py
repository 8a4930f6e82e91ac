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


class Founding(NamedTuple):
    """The call of join() that a communicator descends from."""

    time_ns: int
    name: str
    actor_ids: tuple[str, ...]


class _JoinMailbox:
    def __init__(self) -> None:
        self._foundings: dict[tuple[str, str], Founding] = {}
        self._requests: dict[Founding, dict[bytes, float]] = {}

    def find(self, name: str, actor_id: str) -> Founding | None:
        return self._foundings.get((name, actor_id))

    def put(self, founding: Founding, peer_info: bytes) -> None:
        self._requests.setdefault(founding, {})[peer_info] = time.monotonic()

    def take(self, founding: Founding) -> list[bytes]:
        for actor_id in founding.actor_ids:
            # A later join() under the same name supersedes an earlier one.
            key = (founding.name, actor_id)
            self._foundings[key] = max(founding, self._foundings.get(key, founding))
        oldest = time.monotonic() - _SECONDS_TO_KEEP_A_REQUEST
        return [info for info, when in self._requests.pop(founding, {}).items() if when > oldest]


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


def take_join_requests(founding: Founding) -> list[bytes]:
    return _ask("take", founding) or []


class JoinClient:
    """A newcomer's way into the communicator that `actor_id` was joined to under `name`."""

    def __init__(self, name: str, actor_id: str) -> None:
        self._wanted = (name, actor_id)
        self._founding: Founding | None = None

    def send_request(self, peer_info: bytes) -> None:
        # A newcomer must know the founding before it is admitted, since it may admit others.
        self._founding = self._founding or _ask("find", *self._wanted)
        if self._founding:
            _ask("put", self._founding, peer_info)

    def take_join_requests(self) -> list[bytes]:
        assert self._founding is not None
        return take_join_requests(self._founding)
