"""Where newcomers leave their cards for a running communicator.

Whichever actor needs the lobby starts it, and it dies with that actor. That costs nothing, since
all that it holds is said again: members at each grow(), newcomers at each knock.
"""

import time
from typing import Any, NamedTuple

import ray
from ray.actor import ActorHandle
from ray.exceptions import GetTimeoutError, RayActorError

_SECONDS_TO_ANSWER = 1
_SECONDS_TO_KEEP_A_CARD = 2


class Founding(NamedTuple):
    """The call of join() that a communicator descends from."""

    time_ns: int
    name: str
    actor_ids: tuple[str, ...]


class _Lobby:
    def __init__(self) -> None:
        self._foundings: dict[tuple[str, str], Founding] = {}
        self._knocks: dict[Founding, dict[bytes, float]] = {}

    def find(self, name: str, actor_id: str) -> Founding | None:
        return self._foundings.get((name, actor_id))

    def knock(self, founding: Founding, card: bytes) -> None:
        self._knocks.setdefault(founding, {})[card] = time.monotonic()

    def take(self, founding: Founding) -> list[bytes]:
        for actor_id in founding.actor_ids:
            # A later join() under the same name supersedes an earlier one.
            key = (founding.name, actor_id)
            self._foundings[key] = max(founding, self._foundings.get(key, founding))
        oldest = time.monotonic() - _SECONDS_TO_KEEP_A_CARD
        return [card for card, when in self._knocks.pop(founding, {}).items() if when > oldest]


_lobby: ActorHandle[Any] | None = None


def _ask(method: str, *arguments: object) -> Any:
    """None while the lobby is starting or gone."""
    global _lobby
    if _lobby is None:
        actor_class: Any = ray.remote(_Lobby)
        try:
            _lobby = actor_class.options(
                name="closeranks-lobby",
                get_if_exists=True,
                num_cpus=0,
                scheduling_strategy="DEFAULT",
            ).remote()
        except ValueError:  # the one that held the name has just died
            return None
    try:
        return ray.get(getattr(_lobby, method).remote(*arguments), timeout=_SECONDS_TO_ANSWER)
    except RayActorError:
        _lobby = None
    except GetTimeoutError:
        pass
    return None


def take_knocks(founding: Founding) -> list[bytes]:
    return _ask("take", founding) or []


class Visit:
    """A newcomer's way into the communicator that `actor_id` was joined to under `name`."""

    def __init__(self, name: str, actor_id: str) -> None:
        self._wanted = (name, actor_id)
        self._founding: Founding | None = None

    def knock(self, card: bytes) -> None:
        # It learns the founding before it can be admitted, as it may have to admit others.
        self._founding = self._founding or _ask("find", *self._wanted)
        if self._founding:
            _ask("knock", self._founding, card)

    def take_knocks(self) -> list[bytes]:
        assert self._founding is not None
        return take_knocks(self._founding)
