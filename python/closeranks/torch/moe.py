"""Expert parallelism for CPU tensors: differentiable dispatch and combine, and whole models."""

from closeranks.torch._moe.autograd import Batch, combine, dispatch
from closeranks.torch._moe.model import ExpertParallel

__all__ = ["Batch", "ExpertParallel", "combine", "dispatch"]
