"""The doctor's look at the settings, the launcher and the installed packages."""

import contextlib
import difflib
import importlib.metadata
import os
import platform
import re
from collections.abc import Iterator, Mapping

from closeranks import _native
from closeranks.cli.doctor.findings import Facts, Findings

PREFIX = "CLOSERANKS_"
SECRET = "CLOSERANKS_JOB"
_PACKAGES = ("numpy", "torch", "torch_npu", "torch_xla", "jax", "jaxlib", "libtpu", "ray")
_ALONE = {"RANK": "0", "WORLD_SIZE": "1", "LOCAL_WORLD_SIZE": "1", "TORCHELASTIC_RUN_ID": "doctor"}


@contextlib.contextmanager
def only_settings(variables: Mapping[str, str]) -> Iterator[None]:
    """Puts `variables` in the environment for a while, in place of all CLOSERANKS_* ones."""
    before = dict(os.environ)
    for name in before:
        if name.upper().startswith(PREFIX):
            del os.environ[name]
    os.environ.update(variables)
    try:
        yield
    finally:
        os.environ.clear()
        os.environ.update(before)


def check_settings(findings: Findings) -> tuple[Facts, dict[str, str]]:
    """Returns all settings as they may be shown, and the good ones as they are."""
    known, shown, good = _native.setting_names(), {}, {}
    for name, value in sorted(os.environ.items()):
        if not name.upper().startswith(PREFIX):
            continue
        # An unknown name may be a misspelling of the secret's.
        shown[name] = value if name in known and name != SECRET else "(not shown)"
        if name not in known:
            findings.warning(f"{name} is not a setting, and is ignored", _suggest(name, known))
            continue
        try:
            # One at a time, since the library stops at the first that is bad.
            with only_settings({**_ALONE, name: value}):
                _native.check_settings()
        except (ValueError, RuntimeError) as error:
            findings.error(str(error), f"correct {name}, or unset it")
        else:
            good[name] = value
    return shown, good


def instruction_set(good_settings: Mapping[str, str]) -> str:
    with only_settings({**_ALONE, **good_settings}):
        return _native.check_settings()


def _suggest(name: str, known: list[str]) -> str:
    endings = [each.removeprefix(PREFIX) for each in known]
    if close := difflib.get_close_matches(name.upper().removeprefix(PREFIX), endings, 1):
        return f"rename it to {PREFIX}{close[0]}"
    return f"unset it; the settings are {', '.join(known)}"


def check_launcher(findings: Findings) -> Facts | None:
    try:
        _native.describe_store()  # For its checks.
        name, rank, size = _native.describe_launch()
    except ValueError as error:
        findings.error(
            f"init() would fail here: {error}",
            "correct or unset these variables, or start the job with `closeranks run`",
        )
        return None
    return {"name": name, "rank": rank, "size": size}


def check_versions(findings: Findings) -> Facts:
    """Reads the packages' metadata, as importing a framework may start its runtime."""
    versions: Facts = {"closeranks": _native.__version__, "python": platform.python_version()}
    versions |= {name: _version_of(name) for name in _PACKAGES}
    if versions["numpy"] is None:
        findings.error("NumPy is not installed", "pip install numpy")
    for name, oldest in _oldest_supported().items():
        if versions.get(name) and _release(versions[name]) < _release(oldest):
            findings.warning(
                f"{name} is {versions[name]}, but closeranks supports {oldest} or newer",
                f"pip install '{name}>={oldest}'",
            )
    backends = importlib.metadata.entry_points(group="torch.distributed.backends")
    if versions["torch"] and "closeranks" not in backends.names:
        findings.warning(
            "torch cannot find the closeranks backend by its name",
            "install closeranks with pip, or import closeranks.torch before init_process_group",
        )
    return versions


def _version_of(name: str) -> str | None:
    try:
        return importlib.metadata.version(name)
    except importlib.metadata.PackageNotFoundError:
        return None


def _oldest_supported() -> dict[str, str]:
    if _version_of("closeranks") is None:
        return {}
    requirements = "\n".join(importlib.metadata.requires("closeranks") or [])
    return dict(re.findall(r"^(\w+) *>= *([\d.]+)", requirements, re.MULTILINE))


def _release(version: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", version)[:3]))
