"""Checks what a plain install put in this environment."""

import subprocess
from importlib import metadata

import closeranks

installed = {distribution.name.lower() for distribution in metadata.distributions()}
assert installed == {"closeranks", "numpy"}, installed

package = metadata.distribution("closeranks")
files = {str(file) for file in package.files}
assert {"closeranks/py.typed", "closeranks/_native.pyi"} <= files, files
assert {"closeranks/libcloseranks_mpi.so", "closeranks/jax/__init__.py"} <= files, files
assert not [file for file in files if file.endswith((".a", ".cpp"))], files
assert {"jax", "plots", "ray", "torch"} <= set(package.metadata.get_all("Provides-Extra"))

assert package.version == closeranks.__version__
printed = subprocess.check_output(["closeranks", "--version"], text=True)
assert printed == f"closeranks {package.version}\n", printed
