"""`closeranks paths`: where the package keeps the library for C and C++ programs."""

from __future__ import annotations

import argparse
import os
from pathlib import Path

from closeranks import _native
from closeranks.cli import output

_FOLDERS = {
    "prefix": ".",
    "include": "include",
    "lib": "lib",
    "cmake": "lib/cmake/closeranks",
    "pkgconfig": "lib/pkgconfig",
}

_DESCRIPTION = """\
Print the folders that hold libcloseranks.so.0, its headers, and its files for CMake and
pkg-config. With a name, print that folder alone.
"""

_EXAMPLES = """\
examples:
  cmake -B build -DCMAKE_PREFIX_PATH="$(closeranks paths prefix)"
  PKG_CONFIG_PATH="$(closeranks paths pkgconfig)" pkg-config --cflags --libs closeranks
"""


def add_parser(subparsers: argparse._SubParsersAction[argparse.ArgumentParser]) -> None:
    parser = subparsers.add_parser(
        "paths",
        help="show where the C library and its headers are",
        description=_DESCRIPTION,
        epilog=_EXAMPLES,
    )
    parser.add_argument(
        "name", nargs="?", type=_clean, choices=_FOLDERS, help="one folder (default: all)"
    )
    parser.set_defaults(handler=_show)


def _clean(name: str) -> str:
    return name.strip().lower().replace("-", "")


def _show(arguments: argparse.Namespace) -> int:
    folders = {name: Path(_native.__file__).parent / each for name, each in _FOLDERS.items()}
    if arguments.name:
        text = f"{folders[arguments.name]}\n"
    else:
        text = "".join(f"{name:<11}{folder}\n" for name, folder in folders.items())
    return 0 if output.show(os.fsencode(text)) else 1
