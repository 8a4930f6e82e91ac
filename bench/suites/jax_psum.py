"""Times a jitted float32 psum, from the call until the result is ready, beside JAX's own Gloo."""

import argparse
import functools
import json
import os
import statistics
import subprocess
import sys
import time

import numpy as np

# Bytes per process, calls, and the least speed-up that is wanted.
SIZES = {"16 KiB": (16 << 10, 300, 8), "4 MiB": (4 << 20, 100, 5)}
WARM_UP_CALLS = 20
# Gloo has threads of its own, so it also runs unpinned, and its better time counts.
CONTENDERS = {
    "closeranks": ("mpi", []),
    "Gloo": ("gloo", []),
    "Gloo, unpinned": ("gloo", ["--no-bind"]),
}


def time_psum(size: int, calls: int) -> float:
    """The median, in microseconds."""
    import jax
    from jax.sharding import Mesh, NamedSharding, PartitionSpec

    mesh = Mesh(np.array(jax.devices()), "i")
    rows, shared = PartitionSpec("i"), PartitionSpec()  # type: ignore[no-untyped-call]
    add = functools.partial(jax.lax.psum, axis_name="i")
    psum = jax.jit(jax.shard_map(add, mesh=mesh, in_specs=rows, out_specs=shared))
    wholes = np.random.default_rng(size).standard_normal((2, mesh.size, size // 4), np.float32)
    inputs = [
        jax.make_array_from_callback(whole.shape, NamedSharding(mesh, rows), whole.__getitem__)
        for whole in wholes
    ]
    seconds: list[float] = []
    for call in range(WARM_UP_CALLS + calls):
        start = time.perf_counter()
        result = psum(inputs[call % 2]).block_until_ready()
        seconds.append(time.perf_counter() - start)
    np.testing.assert_allclose(np.asarray(result)[0], wholes[call % 2].sum(axis=0), atol=1e-5)
    return 1e6 * statistics.median(seconds[WARM_UP_CALLS:])


def be_a_rank() -> None:
    import jax

    jax.distributed.initialize()
    times = {name: time_psum(size, calls) for name, (size, calls, _) in SIZES.items()}
    if jax.process_index() == 0:
        print(json.dumps(times))


def run_contender(contender: str, ranks: int) -> dict[str, float]:
    implementation, flags = CONTENDERS[contender]
    launcher = [sys.executable, "-m", "closeranks", "run", "-n", str(ranks), "--jax", *flags]
    chosen = {
        "CLOSERANKS_ACCELERATOR": "none",
        "JAX_PLATFORMS": "cpu",
        "JAX_CPU_COLLECTIVES_IMPLEMENTATION": implementation,
    }
    job = subprocess.run(
        [*launcher, __file__, "--rank"], env=os.environ | chosen, capture_output=True, text=True
    )
    if job.returncode != 0:
        sys.exit(f"{contender} failed:\n{job.stderr}")
    times: dict[str, float] = json.loads(job.stdout[job.stdout.index("{") :].splitlines()[0])
    return times


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-n", dest="ranks", type=int, default=2, help="processes")
    parser.add_argument("--rounds", type=int, default=3, help="jobs for each contender, in turn")
    parser.add_argument("--rank", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.rank:
        return be_a_rank()

    rounds = [
        {contender: run_contender(contender, arguments.ranks) for contender in CONTENDERS}
        for _ in range(arguments.rounds)
    ]
    print(f"psum on {arguments.ranks} processes, medians in microseconds")
    print(f"{'':8}{''.join(f'{contender:>16}' for contender in CONTENDERS)}{'ratio':>9}  target")
    for name, (_, _, target) in SIZES.items():
        times = [
            statistics.median(each[contender][name] for each in rounds) for contender in CONTENDERS
        ]
        ratio = min(times[1:]) / times[0]
        outcome = f"{target}x {'met' if ratio >= target else 'MISSED'}"
        print(f"{name:8}{''.join(f'{each:16.1f}' for each in times)}{ratio:8.1f}x  {outcome}")
    return None


if __name__ == "__main__":
    main()
