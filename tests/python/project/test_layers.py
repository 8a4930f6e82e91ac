"""The layers stay apart, and the check on them is able to fail."""

import re
import subprocess
import sys
from pathlib import Path

SCRIPTS = Path(__file__).parents[3] / "scripts"


def problems_in(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    command = [sys.executable, SCRIPTS / "check-layers"]
    ended = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=30)
    assert ended.returncode == 1
    return ended.stderr.splitlines()


def test_an_include_against_the_layers_is_found(tmp_path):
    bad = {
        "src/base/up.cpp": '#include "parallel/mesh.hpp"',
        "src/base/angled.hpp": "#  include <parallel/mesh.hpp>",
        "src/base/public.cpp": '#include "closeranks/mesh.hpp"',
        "src/base/relative.cpp": '#include "base/../parallel/mesh.hpp"',
        "src/unlisted/any.cpp": "",
        "python/native/nosy.cpp": '#include "base/up.cpp"',
        "include/closeranks/leaky.hpp": '#include "base/text.hpp"',
    }
    good = {
        "CMakeLists.txt": "foreach(layer base\n parallel)",
        "src/parallel/down.cpp": '#include <sys/mman.h>\n#include "base/text.hpp"',
    }
    assert {line.partition(":")[0] for line in problems_in(tmp_path, bad | good)} == set(bad)


def test_a_cycle_is_found_in_cpp_and_in_python(tmp_path):
    files = {
        "CMakeLists.txt": "foreach(layer base)",
        "src/base/left.cpp": '#include "base/right.hpp"',
        "src/base/left.hpp": "",
        "src/base/right.hpp": '#include "base/left.hpp"',
        "python/pack/one.py": "def late():\n    from pack import two",
        "python/pack/two.py": "from pack.one import late\nimport pack.typed",
        "python/pack/typed.py": "if TYPE_CHECKING:\n    import pack.two",
    }
    cycles = [set(re.findall(r"/(\w+)(?: |$)", line)) for line in problems_in(tmp_path, files)]
    assert cycles == [{"left", "right"}, {"one", "two"}]


def test_each_layer_is_its_own_unit_wherever_the_checkout_is(tmp_path):
    """Names that are private to two layers would clash in one unit."""
    checkout = tmp_path / "src/closeranks"
    checkout.parent.mkdir()
    checkout.symlink_to(SCRIPTS.parent)
    command = ["cmake", "-S", checkout, "-B", tmp_path / "build", "-G", "Ninja"]
    subprocess.run(command, check=True, timeout=120)
    units = {path.name for path in tmp_path.glob("build/CMakeFiles/closeranks.dir/Unity/*")}
    assert {f"unity_{layer}_cxx.cxx" for layer in ("base", "transport", "capi")} <= units
