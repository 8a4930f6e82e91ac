"""Tests import no other tests, and benchmarks import nothing from tests/."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[3]
# A pattern also finds the imports of programs that are held in strings.
IMPORT = re.compile(r"^\s*(?:from|import) (\w+)", re.MULTILINE)


def forbidden_imports(root):
    in_tests = {path.stem for path in root.glob("tests/**/*.py")}
    forbidden = {
        "tests": {name for name in in_tests if name.startswith("test_") or name == "conftest"},
        "bench": in_tests | {"tests"},
    }
    return {
        (path.name, name)
        for folder, names in forbidden.items()
        for path in root.glob(f"{folder}/**/*.py")
        for name in names.intersection(IMPORT.findall(path.read_text()))
    }


def test_nothing_imports_a_test():
    assert forbidden_imports(ROOT) == set()


def test_forbidden_imports_are_found(tmp_path):
    files = {
        "tests/support/helper.py": "import os",
        "tests/a/test_one.py": "from helper import x",
        "tests/b/test_two.py": "def f():\n    from test_one import y",
        "bench/suites/speed.py": "import os\nimport helper",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).write_text(text)
    assert forbidden_imports(tmp_path) == {("test_two.py", "test_one"), ("speed.py", "helper")}
