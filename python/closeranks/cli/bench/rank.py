"""What each rank of `closeranks bench` runs."""

import json
import signal
import sys
from collections.abc import Sequence

import closeranks
from closeranks.cli import output
from closeranks.cli.bench.cases import list_cases
from closeranks.cli.bench.contenders import native_contender, torch_contenders
from closeranks.cli.bench.data import Trial
from closeranks.cli.bench.report import Report
from closeranks.cli.bench.timing import WrongResult, measure


def run_rank(
    collectives: Sequence[str],
    dtypes: Sequence[str],
    min_size: int,
    max_size: int,
    as_json: bool,
    compare: str | None,
    cpus: Sequence[int],
) -> int:
    comm = closeranks.init()
    contenders = torch_contenders(cpus) if compare else [native_contender(comm)]
    cases = list_cases(collectives, dtypes, min_size, max_size, comm.size)
    report = None
    if comm.rank == 0:
        report = Report(comm.size, comm.nodes, len(cases), compare=compare, as_json=as_json)
    try:
        for case in cases:
            if report:
                report.announce(case)
            trial = Trial(case, comm.rank, comm.size, as_tensors=bool(compare))
            ours, *gloo = measure(comm, trial, contenders)
            if report:
                report.clear_progress()
                report.add(case, ours, min(gloo, default=None))
    except WrongResult as error:
        if report:
            report.clear_progress()
            output.say(str(error))
        return 1
    except closeranks.Error as error:
        output.say(f"rank {comm.rank}: {error}")
        return 1
    if report:
        report.finish()
    if compare:
        import torch.distributed as dist

        dist.destroy_process_group()
    return 0


if __name__ == "__main__":
    # There is nothing to save, so neither Ctrl-C nor a closed pipe needs a traceback.
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    sys.exit(run_rank(**json.loads(sys.argv[1])))
