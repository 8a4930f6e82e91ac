"""communicator(), as this version of torch allows."""

from typing import TYPE_CHECKING

from closeranks.torch._version import HAS_PYTHON_BACKENDS

if TYPE_CHECKING or HAS_PYTHON_BACKENDS:
    from closeranks.torch._registry import communicator
else:
    from closeranks.torch._older_torch import communicator

__all__ = ["communicator"]
