"""The errors that arise between ranks. A bad argument is a ValueError or a TypeError."""

from collections.abc import Iterable


class Error(RuntimeError):
    """Base of the library's errors. `members` holds the ids of the ranks at fault, if any are."""

    __module__ = "closeranks"

    def __init__(self, message: str = "", members: Iterable[int] = ()) -> None:
        super().__init__(message)
        self.members = list(members)


class RankFailure(Error):
    """Members died, fell silent or closed the communicator while the call needed them."""

    __module__ = "closeranks"


class Timeout(Error):
    """Members did not arrive in time."""

    __module__ = "closeranks"


class Evicted(Error):
    """This rank is a member no more: the others went on without it, or it lost the quorum."""

    __module__ = "closeranks"


class Mismatch(Error):
    """Ranks passed arguments that disagree. Nothing has changed and the communicator works."""

    __module__ = "closeranks"
