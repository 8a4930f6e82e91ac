"""What torch finds through entry points. It is imported with every torch, so it stands apart."""

import os
import sys
from typing import Any

_LAUNCHER_SIZES = ("SLURM_STEP_NUM_TASKS", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE")
_TORCHS_VARIABLES = ("RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")


def _is_older_torch() -> bool:
    return bool(sys.modules["torch"].__version__ < "2.14.0a0")


def _create_on_older_torch(options: Any, _backend_options: object) -> Any:
    from closeranks.torch._older_torch import create

    return create(options, sys._getframe(1))


def register_backend() -> None:
    if _is_older_torch():
        backends = sys.modules["torch.distributed"].Backend
        backends.register_backend("closeranks", _create_on_older_torch, True, ["cpu"])
        return
    # Importing here, and not when torch loads the entry point, lets an error reach the user whole.
    from closeranks.torch._registry import register

    register()


def _extend_env_rendezvous() -> None:
    """Lets our backend start under srun and mpirun, where torch's own rendezvous would raise.

    torch loads a backend only after the rendezvous, and tells the handler no backend's name, so
    the handler reads it from the frame of init_process_group.
    """
    module = sys.modules["torch.distributed.rendezvous"]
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


def _fail_in_init(error: Exception) -> None:
    """An error here would break `import torch`, also for programs that never use a group."""

    def raise_it(*_arguments: Any, **_options: Any) -> None:
        raise error

    helper = sys.modules["torch.distributed.distributed_c10d"]
    vars(helper)["_new_process_group_helper"] = raise_it
    handlers = sys.modules["torch.distributed.rendezvous"]._rendezvous_handlers
    handlers.update(dict.fromkeys(handlers, raise_it))


def _apply_settings() -> None:
    from closeranks import _native

    if _native.join_requested():
        if _is_older_torch():
            raise RuntimeError("closeranks needs torch 2.14 or newer for CLOSERANKS_JOIN")
        register_backend()  # torch would do so only after its rendezvous, which is too late.
    if _native.replace_gloo_requested():
        if _is_older_torch():
            raise RuntimeError("closeranks needs torch 2.14 or newer for replace_gloo")
        from closeranks.torch._registry import replace_gloo

        replace_gloo()


def on_torch_import() -> None:
    if "torch.distributed.rendezvous" not in sys.modules:  # This torch has no distributed package.
        return
    if _is_older_torch():
        register_backend()  # It has no entry point for backends.
    elif any(map(os.environ.get, _LAUNCHER_SIZES)):
        _extend_env_rendezvous()
    if os.environ.get("CLOSERANKS_REPLACE_GLOO") or os.environ.get("CLOSERANKS_JOIN"):
        try:
            _apply_settings()
        except (ImportError, RuntimeError, ValueError) as error:
            _fail_in_init(error)
