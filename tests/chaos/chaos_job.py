"""A job that outlives its ranks: starts them, hears their reports and judges them."""

import collections
import contextlib
import multiprocessing.connection
import os
import secrets
import signal
import statistics
import tempfile
import time
from pathlib import Path

import closeranks as cr
from chaos_calls import bytes_in_epoch
from chaos_rank import ACTIVITIES, Rank, SharedState, count_shared_mappings
from clusters import new_cluster
from ranks import FORK

TIME_LIMIT = 20
# A rank may come to listen for join requests. It also keeps some spare buffers, and a few words
# on each epoch and member that it has seen.
SLACK = {"descriptors": 2, "threads": 0, "shared mappings": 0, "heap bytes": 4 << 20}
SAMPLES = 3
# For a while, a dial to a lost rank holds sockets, and a UCX transfer to one holds two rings.
RELEASED_LATE = {
    "descriptors": lambda pid: len(os.listdir(f"/proc/{pid}/fd")),
    "shared mappings": count_shared_mappings,
}


class Stuck(Exception):
    """The job cannot go on."""


class Process:
    """The parent's view of a rank."""

    def __init__(self, job, host, variables):
        self.host, self.state = host, SharedState.shared()
        self.id = self.epoch = self.members = self.evicted = self.last_error = None
        self.resources = []
        self.pipe, writer = FORK.Pipe(duplex=False)

        def main():
            host.enter()
            os.environ.update(variables)
            Rank(job.seed, len(job.places), self.state, writer).live()

        self.process = FORK.Process(target=main)
        self.process.start()
        writer.close()

    def __repr__(self):
        return (
            f"member {self.id} (pid {self.process.pid}), {ACTIVITIES[self.state.activity]}, in "
            f"epoch {self.epoch} of {self.members}, after {self.evicted or self.last_error}"
        )

    def signal(self, number):
        os.kill(self.process.pid, number)


class Job(contextlib.ExitStack):
    """A letter for each rank names its host. `tally` counts events; `defects` lists the bad."""

    def __init__(self, seed, letters, transport, heartbeat, elastic=True, encrypted=False):
        super().__init__()
        self.seed, self.heartbeat, self.elastic = seed, heartbeat, elastic
        self.tally, self.defects = collections.Counter(), []
        self.ranks, self.suspects = [], set()
        self._members, self._outcomes, self._last_counts = {}, {}, []
        self._hits = collections.defaultdict(set)
        names = sorted(set(letters))
        self.hosts = self.enter_context(new_cluster(len(names))).hosts
        self.places = [self.hosts[names.index(letter)] for letter in letters]
        self._scratch = Path(self.enter_context(tempfile.TemporaryDirectory()))
        self._variables = {
            "MASTER_ADDR": self.hosts[0].ipv4,
            "MASTER_PORT": "29500",
            "CLOSERANKS_JOB": secrets.token_hex(16),
            "CLOSERANKS_TRANSPORT": transport,
            "CLOSERANKS_HEARTBEAT": str(heartbeat),
            "CLOSERANKS_ELASTIC": str(int(elastic)),
            "CLOSERANKS_ENCRYPT": str(int(encrypted)),
            # More would start with the first large call, and pass for a leak.
            "CLOSERANKS_THREADS": "1",
            "UCX_TLS": "tcp",
            "UCX_NET_DEVICES": "eth0",
            "UCX_LOG_LEVEL": "fatal",
            "TMPDIR": str(self._scratch),
        }
        self.callback(lambda: self.kill(self.ranks))

    def start(self):
        for rank, host in enumerate(self.places):
            identity = {
                "RANK": rank,
                "WORLD_SIZE": len(self.places),
                "LOCAL_RANK": self.places[:rank].count(host),
                "LOCAL_WORLD_SIZE": self.places.count(host),
            }
            variables = self._variables | {name: str(value) for name, value in identity.items()}
            self.ranks.append(Process(self, host, variables))
        self.await_work(self.ranks)

    def start_newcomers(self):
        vacant = collections.Counter(self.places) - collections.Counter(
            rank.host for rank in self.ranks
        )
        for host in vacant.elements():
            self.ranks.append(Process(self, host, self._variables | {"CLOSERANKS_JOIN": "1"}))

    def call_bytes(self):
        return bytes_in_epoch(self.seed, self.ranks[0].epoch)

    def kill(self, victims):
        victims = list(victims)
        for victim in victims:
            victim.signal(signal.SIGKILL)
        self.reap(victims)

    def reap(self, victims):
        for victim in victims:
            victim.process.join()
            self.ranks.remove(victim)
            with contextlib.suppress(EOFError), victim.pipe:
                while True:
                    self._take(victim, *victim.pipe.recv())
            self._last_counts.append((victim.id, victim.state.epoch, victim.state.committed))

    def listen(self, seconds):
        """Takes reports until one has come, or for so long."""
        pipes = {rank.pipe: rank for rank in self.ranks}
        for pipe in multiprocessing.connection.wait(pipes, seconds):
            try:
                while pipe.poll():
                    self._take(pipes[pipe], *pipe.recv())
            except EOFError:
                rank = pipes[pipe]
                self.reap([rank])
                self._give_up("crash", f"{rank} ended with {rank.process.exitcode}")

    def wait_until(self, ready, what):
        deadline = time.monotonic() + TIME_LIMIT
        while not ready():
            if any(kind == "crash" for kind, _ in self.defects):
                raise Stuck
            for rank in self.ranks:
                if rank.evicted and rank.id not in self.suspects:
                    self._give_up("wrong side", f"member {rank.id} was evicted")
            if all(rank.evicted for rank in self.ranks):
                self.tally["jobs that lost their quorum to an uneven healing"] += 1
                raise Stuck
            if time.monotonic() > deadline:
                self._give_up("hang", f"waited {TIME_LIMIT} s for {what}")
            self.listen(0.002)

    def await_work(self, ranks):
        """Waits until those of `ranks` that are not evicted, and no others, work together."""

        def working():
            staying = [rank for rank in ranks if not rank.evicted]
            if not staying or any(rank.id is None for rank in staying):
                return False
            expected = staying[0].epoch, sorted(rank.id for rank in staying)
            return all(
                (rank.epoch, rank.members) == expected
                and rank.state.epoch == rank.epoch
                and rank.state.good_steps > 0
                for rank in staying
            )

        self.wait_until(working, f"members {[rank.id for rank in ranks]} to work")
        self.ranks.sort(key=lambda rank: rank.id)

    def _give_up(self, kind, detail):
        self.defects.append((kind, "\n  ".join([detail, *map(repr, self.ranks)])))
        raise Stuck

    def _take(self, rank, event, *details):
        getattr(self, f"_take_{event}")(rank, *details)

    def _take_defect(self, rank, kind, detail):
        self.defects.append((kind, f"{detail}, on {rank}"))

    def _take_entered(self, rank, epoch, members, index, resources):
        if rank.id not in (None, members[index]) or self._members.get(epoch, members) != members:
            self._take_defect(rank, "split membership", f"{members}, {self._members.get(epoch)}")
        rank.id, rank.epoch, rank.members = members[index], epoch, members
        self._members[epoch] = members
        if resources:
            rank.resources.append(resources)

    def _take_raised(self, rank, kind, blamed, message):
        rank.last_error = message
        if rank.id in self.suspects:
            return
        if kind is not cr.RankFailure or not blamed or not self.suspects.issuperset(blamed):
            self._take_defect(rank, "wrong blame", f"{kind.__name__} for {blamed}")

    def _take_hit(self, rank, epoch, traits):
        self._hits[epoch] |= traits

    def _take_evicted(self, rank, message):
        rank.evicted = message

    def _take_left(self, rank, epoch, committed, digest):
        if self._outcomes.setdefault(epoch, (committed, digest)) != (committed, digest):
            detail = f"{committed} calls committed, but {self._outcomes[epoch][0]} elsewhere"
            self._take_defect(rank, "split outcome", detail)

    def check_for_leaks(self, survivor):
        """Threads start on first use, and descriptors of the dead close in the background."""
        samples = survivor.resources[1:]
        if len(samples) < 2 * SAMPLES:
            return
        self.tally["faults outlived by ranks checked for leaks"] += len(samples) - 1
        for name, slack in SLACK.items():
            series = [sample[name] for sample in samples]
            before, after = statistics.median_high(series[:SAMPLES]), min(series[-SAMPLES:])
            if name in RELEASED_LATE and after - before > slack:
                after = self._await_release(survivor, RELEASED_LATE[name], before + slack)
            growth = after - before
            self.tally[f"growth of {name} on those ranks"] += growth
            if growth > slack:
                self._take_defect(survivor, "leak", f"{name}: {series}")

    def _await_release(self, rank, count_of, most):
        """Returns how many the rank has."""
        deadline = time.monotonic() + 8
        while (count := count_of(rank.process.pid)) > most:
            if time.monotonic() > deadline:
                break
            self.listen(0.05)
        return count

    def finish(self):
        self.suspects.update(rank.id for rank in self.ranks)
        hits = dict(self._hits)
        self.kill(self.ranks)
        for member, epoch, committed in self._last_counts:
            if member is not None and committed > self._outcomes.get(epoch, [committed])[0]:
                detail = f"member {member} committed a call that failed in epoch {epoch}"
                self.defects.append(("split outcome", detail))
        self.tally["calls with one outcome"] += sum(count for count, _ in self._outcomes.values())
        for epoch, traits in hits.items():
            self.tally.update(f"first failed call: {trait}" for trait in traits)
            self.tally[f"first failed call: {_size_class(bytes_in_epoch(self.seed, epoch))}"] += 1
        sockets = [host.run("cat /proc/net/unix").splitlines()[1:] for host in self.hosts]
        files = [*self._scratch.iterdir(), *Path("/dev/shm").glob("*closeranks*")]
        if files or any(sockets):
            self.defects.append(("left behind", f"{files} {sockets}"))


def _size_class(size):
    classes = {1 << 10: "up to 1 KiB", 1 << 16: "up to 64 KiB", 1 << 23: "up to 8 MiB"}
    return next((name for limit, name in classes.items() if size <= limit), "up to 16 MiB")
