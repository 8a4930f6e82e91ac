"""The installed package holds the one copy of the core, which C and C++ programs link too."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from closeranks import _native
from clusters import missing
from launching import CLOSERANKS

ROOT = Path(__file__).parents[3]


def paths(*words):
    return subprocess.check_output([*CLOSERANKS, "paths", *words], text=True, timeout=60)


@pytest.mark.parametrize(
    ("name", "file"),
    [
        ("prefix", "lib/libcloseranks.so"),
        ("include", "closeranks/closeranks.h"),
        ("lib", "libcloseranks.so.0"),
        (" CMake", "closeranks-config.cmake"),
        ("pkg-config", "closeranks.pc"),
    ],
)
def test_paths_names_each_folder(name, file):
    folder = paths(name)
    assert Path(folder.rstrip("\n"), file).is_file()
    assert folder in paths()


def test_programs_build_against_the_package():
    subprocess.run([ROOT / "tests/package/check-wheel-users.sh"], check=True, timeout=200)


def test_the_module_loads_its_own_library_whatever_the_search_path(tmp_path):
    (tmp_path / "libcloseranks.so.0").write_text("of another release")
    program = "import closeranks; print(open('/proc/self/maps').read())"
    variables = os.environ | {"LD_LIBRARY_PATH": str(tmp_path)}
    maps = subprocess.check_output([sys.executable, "-c", program], env=variables, text=True)
    own = Path(_native.__file__).resolve().with_name("lib") / "libcloseranks.so.0"
    assert set(re.findall(r"/.*libcloseranks\.so.*", maps)) == {str(own)}


def test_the_module_has_no_copy_of_the_cores_variables():
    """A variable that a header defines would exist once in the library and once in the module."""
    objects = list((ROOT / "build/python/python/native/CMakeFiles/_native.dir").rglob("*.o"))
    if not objects:
        missing("the module's objects are not built: make test-newest")
    listed = subprocess.check_output(["nm", "--demangle", *objects], text=True)
    variables = set(re.findall(r" [bBdDuV] (closeranks::internal::.*)", listed))
    # Constants, an address whose contents nobody reads, and the module's own types do no harm.
    harmless = re.compile(r"::(k[A-Z]\w*|never_read)$|closeranks::python::")
    assert {name for name in variables if not harmless.search(name)} == set()
