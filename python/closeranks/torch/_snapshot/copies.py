"""Chooses the ranks that hold copies of each part, and sends the copies there."""

from collections.abc import Sequence
from typing import NamedTuple

from closeranks import Communicator
from closeranks.torch._messages import exchange, run_together
from closeranks.torch._snapshot.generation import Generation, Part, allocate

# torch's tags have 32 bits, so a program's messages cannot be mistaken for these.
_TAG = 0x6372_736E_6170


class Route(NamedTuple):
    part: int
    sender: int
    receiver: int


def choose_routes(
    holders: Sequence[Sequence[int]], sizes: Sequence[int], hosts: Sequence[int], copies: int
) -> list[Route]:
    """Gives each part that has a holder `copies` more, on other hosts first, and then evenly."""
    held = [list(each) for each in holders]
    load = [0] * len(hosts)
    for ranks, size in zip(held, sizes, strict=True):
        for rank in ranks:
            load[rank] += size + 1
    # Parts differ a little in size, which must not make the last owner's choice a poor one.
    unit = max(sizes) + 1
    routes = []
    for count in range(1, min(1 + copies, len(hosts))):
        for part, ranks in enumerate(held):
            if len(ranks) != count:
                continue
            taken = [hosts[rank] for rank in ranks]
            *_, receiver = min(
                (taken.count(host), round(load[rank] / unit), (rank - ranks[0]) % len(hosts), rank)
                for rank, host in enumerate(hosts)
                if rank not in ranks
            )
            routes.append(Route(part, ranks[0], receiver))
            ranks.append(receiver)
            load[receiver] += sizes[part] + 1
    return routes


def send_copies(
    comm: Communicator, call: str, routes: Sequence[Route], generation: Generation
) -> None:
    """A collective. On an elastic communicator, all survivors gain their parts or none does."""
    parts, sizes = generation.parts, generation.layout.sizes
    incoming = [route for route in routes if route.receiver == comm.rank]
    outgoing = [route for route in routes if route.sender == comm.rank]
    arrivals = run_together(
        comm,
        call,
        lambda: {part: parts.get(part) or Part(allocate(sizes[part])) for part, *_ in incoming},
    )
    receives = [
        comm.recv(arrivals[part].memory, by, _TAG, async_op=True) for part, by, _ in incoming
    ]
    sends = [comm.send(parts[part].memory, to, _TAG, async_op=True) for part, _, to in outgoing]
    for transfer in (*receives, *sends):
        transfer.wait()
    # The last collective of this exchange is the commit.
    values: list[dict[int, dict[str, bytes]]] = [{} for _ in range(comm.size)]
    for part, _, receiver in outgoing:
        values[receiver][part] = parts[part].values
    arrived = exchange(comm, [each or None for each in values])
    for part, sender, _ in incoming:
        arrivals[part].values = arrived[sender][part]
    parts |= arrivals
