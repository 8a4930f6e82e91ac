"""vLLM's platform for this CPU, with closeranks for its communication."""

from typing import Any

from vllm.platforms import cpu_platform_plugin
from vllm.utils.import_utils import resolve_obj_by_qualname

_CpuPlatform: Any = resolve_obj_by_qualname(cpu_platform_plugin())


class Platform(_CpuPlatform):  # type: ignore[misc]
    dist_backend = "closeranks"

    @classmethod
    def check_and_update_config(cls, vllm_config: Any) -> None:
        parallel = vllm_config.parallel_config
        if parallel.enable_expert_parallel and parallel.world_size_across_dp > 1:
            raise ValueError(
                "vLLM's CPU kernel cpu_fused_moe takes no map of experts, and would index a rank's "
                "own experts with the ids of all. Drop --enable-expert-parallel: each rank then "
                "holds a slice of every expert"
            )
        super().check_and_update_config(vllm_config)

    @classmethod
    def get_device_communicator_cls(cls) -> str:
        return "closeranks.vllm._communicator.DeviceCommunicator"
