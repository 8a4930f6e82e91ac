"""Counts the requests to the store and the messages of a call as a job grows, as a Markdown table.

Each host's firewall does the counting. A request or a message is a TCP segment with the PSH flag,
which the kernel sets at the end of each write.
"""

import argparse
import gc
import json
import multiprocessing
import os
import secrets
import statistics
from collections.abc import Callable, Sequence
from datetime import timedelta
from threading import BrokenBarrierError

import torch.distributed as dist
from torch._C._distributed_c10d import TCPStore

import closeranks as cr
import closeranks.torch
from closeranks.cli.bench.cases import format_size, parse_size
from closeranks.cli.launcher.command import rank_count
from harness.cluster_job import MASTER_PORT, TIMEOUT_SECONDS, CheckedSum, Failed, run_main
from namespaces import Cluster, Host

CALLS = 20
FORK = multiprocessing.get_context("fork")
RULES = f"""table inet counting {{
    counter requests {{}}
    counter messages {{}}
    chain arriving {{
        type filter hook input priority 0
        tcp dport {MASTER_PORT} tcp flags psh counter name requests
    }}
    chain leaving {{
        type filter hook output priority 0
        tcp flags psh counter name messages
    }}
}}
"""


def take_count(host: Host, counter: str) -> int:
    listing = json.loads(host.run(f"nft --json reset counter inet counting {counter}"))
    return int(listing["nftables"][-1]["counter"]["packets"])


def run_rank(with_torch: bool, sizes: Sequence[int], pause: Callable[[], None]) -> None:
    if with_torch:
        rank, ranks = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
        limit = timedelta(seconds=TIMEOUT_SECONDS)
        store = TCPStore(os.environ["MASTER_ADDR"], MASTER_PORT, ranks, rank == 0, limit)
        pause()
        dist.init_process_group("closeranks", store=store, rank=rank, world_size=ranks)
        comm = closeranks.torch.communicator()
    else:
        pause()
        comm = cr.init(timeout=TIMEOUT_SECONDS)
    pause()
    for data in map(CheckedSum, sizes):
        for calls in (1, CALLS):  # The first opens the links.
            for _ in range(calls):
                comm.all_reduce(data.input, out=data.output)
                data.check_and_clear()
            pause()


def measure(ranks: int, per_host: int, with_torch: bool, sizes: Sequence[int]) -> list[float]:
    """The store's requests, and for each size the messages of the busiest host in one call."""
    barrier = FORK.Barrier(ranks + 1, timeout=TIMEOUT_SECONDS)

    def pause() -> None:
        barrier.wait()
        barrier.wait()

    def start_rank(rank: int) -> None:
        hosts[rank // per_host].enter()
        os.environ.update(variables, RANK=str(rank))
        try:
            run_rank(with_torch, sizes, pause)
        except BaseException:
            barrier.abort()
            raise

    def count(counter: str) -> int:
        barrier.wait()
        most = max(take_count(host, counter) for host in hosts)
        barrier.wait()
        return most

    with Cluster(ranks // per_host) as cluster:
        hosts = cluster.hosts
        variables = {
            "WORLD_SIZE": str(ranks),
            "MASTER_ADDR": hosts[0].ipv4,
            "MASTER_PORT": str(MASTER_PORT),
            "CLOSERANKS_JOB": secrets.token_hex(),
        }
        for host in hosts:
            host.run("nft -f -", stdin=RULES)
        for rank in range(ranks):
            process = FORK.Process(target=start_rank, args=(rank,))
            process.start()
            cluster.callback(process.join)
            cluster.callback(process.kill)
        try:
            count("requests")
            counts: list[float] = [count("requests")]
            for _ in sizes:
                count("messages")
                counts.append(count("messages") / CALLS)
        except BrokenBarrierError:
            raise Failed("a rank failed or took too long") from None
    return counts


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "-n",
        dest="ranks",
        type=rank_count,
        nargs="+",
        default=[16, 32, 64, 128],
        help="(16 ... 128)",
    )
    parser.add_argument("--per-host", type=rank_count, default=8, help="ranks on each host (8)")
    parser.add_argument(
        "--sizes", type=parse_size, nargs="+", default=[8, 32 << 10], help="of the calls (8 32K)"
    )
    parser.add_argument("--repeats", type=rank_count, default=3, help="of each start-up (3)")
    arguments = parser.parse_args()
    per_host, sizes = arguments.per_host, arguments.sizes
    if any(ranks % per_host or not 2 <= ranks // per_host <= 254 for ranks in arguments.ranks):
        parser.error("each number of ranks must fill 2 to 254 hosts")
    gc.freeze()
    titles = ["ranks", "hosts", "requests to our store", "requests to torch's store"]
    titles += [f"messages from a host, {format_size(size)}" for size in sizes]
    print("\n### Medians for start-up, and the busiest host in one all_reduce\n")
    print("|", " | ".join(titles), "|")
    print("|" + "---:|" * len(titles), flush=True)
    for ranks in arguments.ranks:
        requests = [
            statistics.median(
                measure(ranks, per_host, with_torch, [])[0] for _ in range(arguments.repeats)
            )
            for with_torch in (False, True)
        ]
        cells = [ranks, ranks // per_host, *requests, *measure(ranks, per_host, False, sizes)[1:]]
        print("|", " | ".join(f"{cell:g}" for cell in cells), "|", flush=True)


if __name__ == "__main__":
    run_main(main)
