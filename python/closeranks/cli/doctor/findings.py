"""What `closeranks doctor` has to complain of."""

from typing import Any

Facts = dict[str, Any]


class Findings:
    """An error would stop a job. A warning would slow it, or stop only some programs."""

    def __init__(self) -> None:
        self.problems: list[dict[str, str]] = []

    def error(self, problem: str, fix: str) -> None:
        self.problems.append({"severity": "error", "problem": problem, "fix": fix})

    def warning(self, problem: str, fix: str) -> None:
        self.problems.append({"severity": "warning", "problem": problem, "fix": fix})

    @property
    def ok(self) -> bool:
        return all(each["severity"] != "error" for each in self.problems)
