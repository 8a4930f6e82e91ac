"""Expert parallelism for CPU tensors: differentiable dispatch and combine, and whole models."""

from closeranks.torch._expert_autograd import Batch, combine, dispatch
from closeranks.torch._expert_model import ExpertParallel

__all__ = ["Batch", "ExpertParallel", "combine", "dispatch"]
