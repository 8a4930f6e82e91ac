"""A plugin for vLLM on CPUs. It does nothing unless VLLM_PLUGINS names closeranks."""

import os


def _is_requested() -> bool:
    # Without the variable, vLLM loads every plugin that is installed.
    return "closeranks" in os.environ.get("VLLM_PLUGINS", "").split(",")


def platform_name() -> str | None:
    """The entry point in vllm.platform_plugins."""
    if not _is_requested():
        return None
    from vllm.platforms import cpu_platform_plugin

    return "closeranks.vllm._platform.Platform" if cpu_platform_plugin() else None


def require_platform() -> None:
    """The entry point in vllm.general_plugins, which runs in every process of vLLM."""
    if not _is_requested():
        return
    from vllm.platforms import current_platform

    if not current_platform.is_cpu():
        raise RuntimeError(
            "closeranks serves only vLLM's CPU platform, but vLLM has chosen "
            f"{type(current_platform).__name__}; take closeranks out of VLLM_PLUGINS"
        )
    from closeranks.vllm._platform import Platform

    # Under VLLM_TARGET_DEVICE=cpu, vLLM makes its platform without asking any plugin.
    current_platform.__class__ = Platform
