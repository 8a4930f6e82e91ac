"""The faults. Each hits a job at full strength, and returns once those who should go on do.

None hits `spared`, who lives long enough to show leaks.
"""

import contextlib
import signal
import time

from chaos_rank import ACTIVITIES, IN_CALL, IN_GROW, IN_SHRINK
from network_faults import DROP, PROHIBIT, RESET, firewall, reset_connections, unplugged

_SECONDS_PER_BYTE = 4e-9


def _await_moment(job, rng, victim):
    """Waits for a random moment, which mostly is one when the victim is in a call."""
    time.sleep(rng.uniform(0, 0.003 + job.call_bytes() * _SECONDS_PER_BYTE))
    if rng.random() < 0.8:
        _await_activity(victim, IN_CALL, 0.5)


def _await_activity(rank, activity, seconds):
    deadline = time.monotonic() + seconds
    while rank.state.activity != activity and time.monotonic() < deadline:
        time.sleep(20e-6)


def _send(job, victims, number):
    job.suspects.update(victim.id for victim in victims)
    for victim in victims:
        victim.signal(number)


def _count_activities(job, victims, event):
    job.tally.update(f"{event} {ACTIVITIES[victim.state.activity]}" for victim in victims)


def kill(job, rng, spared):
    candidates = [rank for rank in job.ranks if rank is not spared]
    rng.shuffle(candidates)
    kinds = [
        "one",
        "rank 0",
        "two at once",
        "a second in shrink",
        "a second in grow",
        "all but one",
    ]
    (kind,) = rng.choices(kinds, [6, 3, 4, 4, 2, 1])
    if not job.elastic or (kind == "rank 0" and job.ranks[0] is spared):
        kind = "one"
    if kind == "rank 0":
        candidates = job.ranks[:1]
    victims = candidates[: {"two at once": 2, "all but one": len(job.ranks) - 1}.get(kind, 1)]
    pause = rng.uniform(0, 0.002) * rng.randrange(2)

    _await_moment(job, rng, victims[0])
    _send(job, victims, signal.SIGKILL)
    if kind == "a second in shrink":
        _await_activity(candidates[1], IN_SHRINK, 0.1)
        time.sleep(pause / 4)
        _send(job, candidates[1:2], signal.SIGKILL)
        victims = candidates[:2]
    job.reap(victims)
    job.await_work(job.ranks)
    if kind == "a second in grow":
        job.start_newcomers()
        _await_admission(candidates[1])
        time.sleep(pause)
        _send(job, candidates[1:2], signal.SIGKILL)
        job.reap(candidates[1:2])
        victims = candidates[:2]
    _count_activities(job, victims, "killed")
    job.tally[f"kill: {kind}"] += 1


def _await_admission(rank):
    """A grow() that admits somebody takes longer than one that finds nobody."""
    deadline = time.monotonic() + 0.1
    while time.monotonic() < deadline:
        steps = rank.state.good_steps
        _await_activity(rank, IN_GROW, 0.01)
        time.sleep(0.001)
        if (rank.state.activity, rank.state.good_steps) == (IN_GROW, steps):
            return


def freeze(job, rng, spared):
    candidates = [rank for rank in job.ranks if rank is not spared]
    victims = rng.sample(candidates, rng.choice([1, 1, (len(job.ranks) - 1) // 2]))
    kind = rng.choice(["woken early", "woken near the limit", "woken after eviction"])
    _await_moment(job, rng, victims[0])
    _send(job, victims, signal.SIGSTOP)
    time.sleep(0.005)
    _count_activities(job, victims, "frozen")
    _keep_silent(job, rng, kind, victims, lambda: _send(job, victims, signal.SIGCONT))


def partition(job, rng, spared, verdict=DROP):
    side = rng.sample(job.hosts, rng.randrange(1, len(job.hosts)))
    sides = [
        [rank for rank in job.ranks if (rank.host in side) == among] for among in (True, False)
    ]
    losers, winners = sorted(sides, key=lambda ranks: (len(ranks), -ranks[0].id))
    if spared in losers:
        return partition(job, rng, spared, verdict)
    other_side = [host for host in job.hosts if host not in side]
    deafness = [(side, other_side), (other_side, side)][: rng.choice([1, 2])]
    kind = rng.choice(["healed early", "healed near the limit", *["healed after eviction"] * 2])
    if kind == "healed early" and job.tally["cuts"]:
        kind = "healed near the limit"
    job.tally["partition: one-way" if len(deafness) == 1 else "partition: two-way"] += 1
    job.tally["partition: a tie"] += len(losers) == len(winners)

    _await_moment(job, rng, losers[0])
    job.suspects.update(rank.id for rank in losers)
    if kind == "healed near the limit":
        # Connections recover one by one, which makes for cuts that have no two sides. One
        # membership and one outcome must still hold.
        job.suspects.update(rank.id for rank in winners)
    with contextlib.ExitStack() as firewalls:
        for deaf, unheard in deafness:
            for host in deaf:
                firewalls.enter_context(firewall(host, unheard, verdict))
        _count_activities(job, losers[:1], "cut off")
        return _keep_silent(job, rng, kind, losers, firewalls.close)


def cut(job, rng, spared):
    """A partition by firewalls that answer, so that each side sees the other refuse."""
    verdict = rng.choice([RESET, RESET, PROHIBIT, DROP])
    job.tally[f"cut: {verdict}"] += 1
    partition(job, rng, spared, verdict)


def outage(job, rng, spared):
    """A fault that ends within 80% of the heartbeat limit must cost nothing but time."""
    host, *others = rng.sample(job.hosts, len(job.hosts))
    peers = others[: rng.randint(1, len(others))]
    kind = rng.choice(["reset", "resets", "firewall", "firewall", "flap", "blackout"])
    span = job.heartbeat * rng.uniform(*rng.choices([(0, 0.1), (0.1, 0.7)], [3, 1])[0])
    epoch = job.ranks[0].epoch
    with contextlib.ExitStack() as scene:
        if rng.random() < 0.25:
            scene.enter_context(_between_calls(job))
        else:
            _await_moment(job, rng, job.ranks[0])
        _count_activities(job, job.ranks[:1], "network failed")
        start = time.monotonic()
        with contextlib.ExitStack() as fault:
            if kind == "firewall":
                fault.enter_context(firewall(host, peers, rng.choice([RESET, PROHIBIT])))
            elif kind == "blackout":
                fault.enter_context(firewall(host, peers))
                fault.enter_context(firewall(peers[0], [host]))
            elif kind == "flap":
                fault.enter_context(unplugged(host, others))
            if kind.startswith("reset") or rng.random() < 0.25:
                reset_connections(host, peers)
            while kind != "reset" and time.monotonic() < start + span:
                time.sleep(0.005)
                if kind == "resets":
                    reset_connections(host, peers)
        # On a busy machine the tools that end a fault can be late.
        if time.monotonic() > start + 0.8 * job.heartbeat:
            job.suspects.update(rank.id for rank in job.ranks)
            job.tally["outages"] -= 1
            job.tally["outages that overran, and do not count"] += 1
    job.tally[f"outage: {kind}"] += 1
    _await_calm(job)
    if not job.suspects and any(rank.epoch != epoch for rank in job.ranks):
        job.defects.append(("failed call", f"after {kind} for {span:.2f} s: {job.ranks}"))
    job.kill(rank for rank in job.ranks if rank.evicted)


@contextlib.contextmanager
def _between_calls(job):
    steps = max(rank.state.good_steps for rank in job.ranks) + 3
    for rank in job.ranks:
        rank.state.rest_after = steps
    job.wait_until(lambda: any(rank.state.good_steps >= steps for rank in job.ranks), "a rest")
    time.sleep(0.01)
    yield
    for rank in job.ranks:
        rank.state.rest_after = 0


def _keep_silent(job, rng, kind, victims, end):
    """Lets a silence last as `kind` says, ends it, and sees who is left."""
    others = [rank for rank in job.ranks if rank not in victims]
    job.tally[kind] += 1
    if kind.endswith("after eviction"):
        job.await_work(others)
        if kind.startswith("healed"):
            job.wait_until(lambda: all(rank.evicted for rank in victims), "Evicted")
        end()
        job.wait_until(lambda: all(rank.evicted for rank in victims), "Evicted")
    else:
        span = (0, 0.2) if kind.endswith("early") else (0.7, 1.6)
        time.sleep(job.heartbeat * rng.uniform(*span))
        end()
    _await_calm(job)
    evicted = [rank for rank in job.ranks if rank.evicted]
    if evicted and kind == "woken early":
        job.defects.append(("wrong side", f"evicted after a short freeze: {evicted}"))
    outcome = "others" if set(evicted) - set(victims) else "some" if evicted else "nobody"
    job.tally[f"{kind}: {outcome} evicted"] += 1
    job.kill(evicted)


def _await_calm(job):
    """Waits until no outcome is on its way: the members have gone on working for a while."""
    while True:
        job.await_work(job.ranks)
        staying = [rank for rank in job.ranks if not rank.evicted]
        job.listen(0)
        time.sleep(job.heartbeat / 10)
        if _make_steps(job, staying):
            return


def _make_steps(job, ranks):
    """False if the members change first."""
    epoch, steps = ranks[0].epoch, ranks[0].state.good_steps

    def changed():
        return any(rank.evicted or rank.state.epoch != epoch for rank in ranks)

    job.wait_until(
        lambda: changed() or all(rank.state.good_steps >= steps + 2 for rank in ranks), "steps"
    )
    return not changed()


FAULTS = {"kills": kill, "freezes": freeze, "partitions": partition, "outages": outage, "cuts": cut}
