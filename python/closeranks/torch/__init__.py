"""closeranks as a backend of torch.distributed.

`torch.distributed.init_process_group("closeranks")` finds it without this import.
"""

from closeranks.torch import _version  # noqa: F401, I001 (checks torch before the rest needs it)

from closeranks.torch import moe, parallel
from closeranks.torch._compression import compress_all_gather, compress_ddp, compress_reduce_scatter
from closeranks.torch._device_mesh import device_mesh
from closeranks.torch._recovery import grow, recover
from closeranks.torch._registry import communicator, register as _register, replace_gloo

__all__ = [
    "communicator",
    "compress_all_gather",
    "compress_ddp",
    "compress_reduce_scatter",
    "device_mesh",
    "grow",
    "moe",
    "parallel",
    "recover",
    "replace_gloo",
]

_register()
