"""The environment of the tests' JAX programs, whose time goes into compiling."""

from importlib.metadata import distributions


def quick_jax(platform="cpu"):
    """XLA still rewrites and schedules the program, but spends little on its machine code."""
    flags = "--xla_backend_optimization_level=0"
    # A flag that XLA does not know ends the process.
    if any(jaxlib.version.startswith("0.10.") for jaxlib in distributions(name="jaxlib")):
        flags += " --xla_cpu_use_fusion_emitters=false"
    return {"JAX_PLATFORMS": platform, "XLA_FLAGS": flags}
