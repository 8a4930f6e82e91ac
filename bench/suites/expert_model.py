"""Measures ExpertParallel on a pretrained model, and prints a Markdown table.

memory   Each rank's peak in loading and in saving, beside the weights that it keeps.
speed    Prefill and decode on 2 ranks, in turn with transformers' own expert parallelism. All
         contenders work on the same sequences: ours divides them, and theirs shares them.
"""

import argparse
import collections
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
import transformers
from torch.distributed.device_mesh import DeviceMesh
from transformers.distributed.configuration_utils import DistributedConfig

import closeranks as cr
from closeranks.torch.moe import ExpertParallel
from harness.flags import positive_count
from harness.memory import memory_mib, reset_peak
from harness.tables import markdown_table

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
DECODE_STEPS = 8


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("what", choices=["memory", "speed"])
    parser.add_argument("--model", default=MODEL, help="a name or a folder")
    parser.add_argument("--dtype", default="bfloat16", help="(default: bfloat16)")
    parser.add_argument("-n", type=positive_count, default=2, help="ranks (default: 2)")
    parser.add_argument("--batch", type=positive_count, default=1, help="a rank (default: 1)")
    parser.add_argument("--prompt", type=positive_count, default=256, help="tokens (default: 256)")
    parser.add_argument("--rounds", type=positive_count, default=3, help="(default: 3)")
    parser.add_argument("--folder", type=Path, help=argparse.SUPPRESS)
    return parser.parse_args()


def measure_memory(arguments: argparse.Namespace, comm: cr.Communicator) -> list[list[str]]:
    # The interpreter's own memory includes the modules of transformers that the model needs.
    config = transformers.AutoConfig.from_pretrained(arguments.model)
    transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]
    interpreter = memory_mib("VmRSS")
    reset_peak()
    parallel = ExpertParallel.from_pretrained(arguments.model, comm, dtype=arguments.dtype)
    loading = memory_mib("VmHWM") - interpreter
    reset_peak()
    parallel.save_pretrained(arguments.folder / "model", comm)
    saving = memory_mib("VmHWM") - interpreter
    kept = sum(each.nbytes for each in parallel.model.parameters()) / 2**20
    rows = [["rank", "MiB kept", "peak in loading", "ratio", "peak in saving", "ratio"]]
    for rank, figures in enumerate(comm.all_gather(torch.tensor([[kept, loading, saving]]))):
        own, *peaks = figures.tolist()
        cells = [cell for peak in peaks for cell in (f"{peak:,.0f}", f"{peak / own:.2f}")]
        rows.append([str(rank), f"{own:,.0f}", *cells])
    return rows


@torch.inference_mode()
def time_steps(model: Any, tokens: torch.Tensor, comm: cr.Communicator) -> list[float]:
    """Milliseconds on the slowest rank: of the prefill, and then of each decode step."""
    cache, times = transformers.DynamicCache(), []
    for piece in torch.split(tokens, [tokens.size(1) - DECODE_STEPS, *[1] * DECODE_STEPS], 1):
        comm.barrier()
        start = time.perf_counter()
        model(piece, cache=cache, logits_to_keep=1)
        times.append(1e3 * (time.perf_counter() - start))
    return comm.all_reduce(torch.tensor(times), "max").tolist()


def own_memory(model: torch.nn.Module) -> None:
    """transformers leaves weights in the mapped file, where they are not aligned."""
    for parameter in model.parameters():
        local = getattr(parameter, "_local_tensor", parameter)
        local.data = local.data.clone()


def measure_speed(arguments: argparse.Namespace, comm: cr.Communicator) -> list[list[str]]:
    # Prose, because random tokens would choose other experts than a real prompt does.
    prose = (Path(__file__).parents[2] / "LICENSE").read_text().split()
    ids = transformers.AutoTokenizer.from_pretrained(arguments.model).encode(" ".join(prose))
    shape = comm.size * arguments.batch, arguments.prompt + DECODE_STEPS
    tokens = torch.tensor(ids)[torch.arange(shape[0] * shape[1]) % len(ids)].view(shape)
    ours = ExpertParallel.from_pretrained(arguments.model, comm, dtype=arguments.dtype).model
    store = (arguments.folder / "store").as_uri()
    dist.init_process_group("gloo", store, rank=comm.rank, world_size=comm.size)
    layout = DistributedConfig(ep_size=comm.size, tp_size=comm.size, tp_plan={})
    theirs = transformers.AutoModelForCausalLM.from_pretrained(
        arguments.model, dtype=arguments.dtype, distributed_config=layout
    )
    own_memory(theirs)
    contenders = {
        "ExpertParallel": (ours, tokens.chunk(comm.size)[comm.rank], None),
        "transformers' own, on Gloo": (theirs, tokens, dist.group.WORLD),
        "transformers' own, on closeranks": (theirs, tokens, dist.new_group(backend="closeranks")),
    }
    prefills, decodes = collections.defaultdict(list), collections.defaultdict(list)
    for turn in range(1 + arguments.rounds):
        for name, (model, own_tokens, group) in contenders.items():
            # Their layers ask the mesh for its group in each call, so one model serves both.
            with mock.patch.object(DeviceMesh, "get_group", lambda *_, group=group: group):
                prefill, *steps = time_steps(model, own_tokens, comm)
            if turn > 0:
                prefills[name].append(prefill)
                decodes[name].extend(steps)
    dist.destroy_process_group()

    rows = [["", "prefill, ms", "ratio", "decode step, ms", "ratio"]]
    for name in prefills:
        rows.append([name])
        for times in (prefills, decodes):
            own, base = (statistics.median(times[each]) for each in (name, "ExpertParallel"))
            rows[-1] += [f"{own:,.1f}", f"{own / base:.2f}"]
    return rows


def main() -> int:
    arguments = parse_arguments()
    if arguments.folder:
        transformers.logging.disable_progress_bar()  # type: ignore[no-untyped-call]
        comm = cr.init()
        rows = (measure_memory if arguments.what == "memory" else measure_speed)(arguments, comm)
        if comm.rank == 0:
            print(f"\n{markdown_table(rows)}", flush=True)
        return 0
    with tempfile.TemporaryDirectory() as folder:
        launcher = [sys.executable, "-m", "closeranks", "run", "-n", str(arguments.n)]
        environment = {**os.environ, "GLOO_SOCKET_IFNAME": "lo"}
        return subprocess.call([*launcher, *sys.argv, "--folder", folder], env=environment)


if __name__ == "__main__":
    try:
        sys.exit(main())
    except KeyboardInterrupt:
        sys.exit(130)
