"""The mesh: a rank's communicators for each kind of parallelism."""

import weakref
from typing import NoReturn

from closeranks import _native
from closeranks._native import Communicator

_current: "Mesh | None" = None
# For each group of a mesh, the name of the communicator that the mesh was made on.
_parents: weakref.WeakKeyDictionary[Communicator, str] = weakref.WeakKeyDictionary()


def current() -> "Mesh | None":
    return _current


def invalidate(replaced: Communicator) -> None:
    """Break the groups of all meshes on a communicator that has other members now."""
    name = _native.group_name(replaced)
    for group, parent in list(_parents.items()):
        if parent == name:
            _native.report_own_fault(
                group, "has replaced the communicator of this Mesh; rebuild it"
            )
            invalidate(group)


class Mesh:
    """The groups of two grids over the ranks of `comm`, as in Megatron-LM. A collective.

    The dense grid has the axes tp, cp, dp and pp, and the experts' has etp, ep, edp and the same
    pp. dp and edp take the ranks that are left, and etp is tp by default. `order` lists the fastest
    axis first; there tp stands for etp too, and dp for edp.

    All groups are formed here, and none of them is `comm` itself. The mesh that was made last is
    the *current* one until it is closed.
    """

    __module__ = "closeranks"

    def __init__(
        self,
        comm: Communicator,
        *,
        tp: int = 1,
        cp: int = 1,
        pp: int = 1,
        ep: int = 1,
        etp: int | None = None,
        order: str = "tp-cp-ep-dp-pp",
        **unknown: NoReturn,  # So that a wrong keyword raises on the other ranks too.
    ) -> None:
        global _current
        if not isinstance(comm, Communicator):
            raise TypeError(f"comm must be a Communicator, not {type(comm).__name__}")
        self._choices = {"tp": tp, "cp": cp, "pp": pp, "ep": ep, "etp": etp, "order": order}
        self._layout, self._communicators = _native.form_mesh(comm, self._choices | unknown)
        _parents.update(dict.fromkeys(self._communicators, _native.group_name(comm)))
        self._rank, self._size = comm.rank, comm.size
        _current = self

    def __getitem__(self, axes: str) -> Communicator:
        """Return the ranks that differ from this one only along `axes`, such as "tp" or "dp-cp".

        It is not a collective. Axes that give the same groups give the same communicator; to
        use two of them from different threads, or close one, take its `split(0)`.
        """
        return self._communicators[self._layout.partition_along(axes)]

    def groups(self, axes: str) -> list[list[int]]:
        """Return all the groups along `axes`, as ranks of `comm`, in ascending order."""
        return self._layout.groups(self._layout.partition_along(axes))

    def rebuild(self, comm: Communicator, **changes: int | str | None) -> "Mesh":
        """Return a mesh over `comm` with this one's arguments and `changes`, and close this one.

        It is for the communicator that shrink() or grow() returned. Newcomers call Mesh() with the
        same arguments. If it fails, this mesh stays as it is.
        """
        mesh = Mesh(comm, **(self._choices | changes))  # type: ignore[arg-type]
        self.close()
        return mesh

    def close(self) -> None:
        """Close the mesh's communicators. It is not a collective."""
        self.__exit__(None, None, None)

    def __enter__(self) -> "Mesh":
        return self

    def __exit__(self, *exception: object) -> None:
        global _current
        if _current is self:
            _current = None
        for communicator in self._communicators:
            communicator.__exit__(*exception)

    def __repr__(self) -> str:
        dense, expert = (
            " ".join(f"{name}={extent}" for name, extent in self._layout.grid(expert))
            for expert in (False, True)
        )
        return f"<closeranks.Mesh rank {self._rank} of {self._size}: {dense}; {expert}>"
