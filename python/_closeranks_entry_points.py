"""What torch finds through entry points. It is imported with every torch, so it stands apart."""

import os
import sys
from typing import Any

_LAUNCHER_SIZES = ("SLURM_STEP_NUM_TASKS", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE")
_TORCHS_VARIABLES = ("RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")


def register_backend() -> None:
    # Importing here, and not when torch loads the entry point, lets an error reach the user whole.
    from closeranks.torch._registry import register

    register()


def _extend_env_rendezvous() -> None:
    """Lets our backend start under srun and mpirun, where torch's own rendezvous would raise.

    torch loads a backend only after the rendezvous, and tells the handler no backend's name, so
    the handler reads it from the frame of init_process_group.
    """
    module = sys.modules.get("torch.distributed.rendezvous")
    if module is None:  # This torch has no distributed package.
        return
    torchs_handler = module._rendezvous_handlers["env"]

    def handler(url: str, **options: Any) -> Any:
        frame: Any = sys._getframe()
        while frame is not None and frame.f_code.co_name != "init_process_group":
            frame = frame.f_back
        backend = str(frame.f_locals.get("backend")) if frame is not None else ""
        ours = "closeranks" in backend
        if "gloo" in backend and (native := sys.modules.get("closeranks._native")):
            ours |= native.replace_gloo_requested()
        if not ours or "?" in url or all(map(os.environ.get, _TORCHS_VARIABLES)):
            return torchs_handler(url, **options)
        from closeranks.torch._rendezvous import rendezvous_by_launcher

        return rendezvous_by_launcher(**options)

    module._rendezvous_handlers["env"] = handler


def on_torch_import() -> None:
    if any(map(os.environ.get, _LAUNCHER_SIZES)):
        _extend_env_rendezvous()
    if not (os.environ.get("CLOSERANKS_REPLACE_GLOO") or os.environ.get("CLOSERANKS_JOIN")):
        return
    from closeranks import _native

    if _native.join_requested():
        register_backend()  # torch would do so only after its rendezvous, which is too late.
    if _native.replace_gloo_requested():
        from closeranks.torch import replace_gloo

        replace_gloo()
