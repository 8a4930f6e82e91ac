"""Rewrites the generated sections of a Markdown page."""

from pathlib import Path


class Section:
    """What lies between `<!-- make bench: NAME -->` and the next `<!-- end -->`."""

    def __init__(self, page: Path, name: str) -> None:
        """Raises OSError or ValueError now, rather than after minutes of measuring."""
        self._page = page
        self._start, self._end = f"<!-- make bench: {name} -->", "<!-- end -->"
        self._surroundings()

    def write(self, text: str) -> None:
        before, after = self._surroundings()
        self._page.write_text(f"{before}{self._start}\n\n{text}\n\n{self._end}{after}", "utf-8")

    def _surroundings(self) -> tuple[str, str]:
        before, _, rest = self._page.read_text("utf-8").partition(self._start)
        inside, end, after = rest.partition(self._end)
        if not end or "<!-- make bench:" in inside:
            raise ValueError(f"{self._page} needs {self._start} and then {self._end}")
        return before, after
