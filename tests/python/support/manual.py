"""Reads the manual: its samples, links and anchors.

Every fenced block is a sample that must run, except `text`. By its language it is:

    python   A program for two ranks. If it does not begin with an import, it continues the one
             before. If it begins with `# name.py`, it is a file that a later `sh` block must start.
    sh       Commands, in a folder that has the page's files and `examples`.
    c        Statements. All those of a page are the body of one main(), for two ranks.

A comment on the line before a block changes that:

    <!-- run: ranks=4 NAME=value -->   Another number of ranks, and variables for them.
    <!-- run: hosts=2 -->              Commands for each of these hosts, with NODE and HOST0 set.
    <!-- run: slurm=2 -->              A script for sbatch, which only `make test-slurm` runs.
    <!-- output -->                    Lines that the sample before must print, in any order.
    <!-- not run: the reason -->
"""

import re
from dataclasses import dataclass, field
from pathlib import Path

ROOT = Path(__file__).resolve().parents[3]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]

_BLOCK = re.compile(
    r"^(?: *<!-- (?P<marker>[^\n]*) -->\n)?"
    r"(?P<indent> *)(?P<fence>```+|~~~+)(?P<language>[^\n]*)\n(?P<code>.*?)^ *(?P=fence)$",
    re.MULTILINE | re.DOTALL,
)


@dataclass
class Sample:
    line: int
    language: str
    code: str
    options: dict = field(default_factory=dict)
    files: dict = field(default_factory=dict)
    output: list = field(default_factory=list)


def samples_of(text):
    """Raises ValueError for a block that would not run and does not say why."""
    samples, files, unstarted = [], {}, set()
    for block in _BLOCK.finditer(text):
        marker, language = block["marker"] or "", block["language"]
        code = re.sub(f"(?m)^{block['indent']}", "", block["code"])
        line = text.count("\n", 0, block.start("code")) + 1
        earlier = [sample for sample in samples if sample.language == language]
        if re.fullmatch(r"not run: \S+ .+", marker) or (language, marker) == ("text", ""):
            continue
        if (language, marker) == ("text", "output") and samples:
            samples[-1].output += code.splitlines()
        elif not re.fullmatch(r"(run:( \w+=\S+)+)?", marker):
            raise ValueError(f"line {line}: cannot follow the marker '{marker}'")
        elif language not in ("python", "sh", "c"):
            raise ValueError(f"line {line}: cannot run '{language}'; mark it 'not run: the reason'")
        elif language == "python" and (name := re.match(r"# (\w+\.py)\n", code)):
            files[name[1]] = code
            unstarted.add(name[1])
        elif earlier and language != "sh" and not code.startswith(("import ", "from ")):
            earlier[-1].code += code
        else:
            options = dict(word.split("=", 1) for word in marker.split()[1:])
            samples.append(Sample(line, language, code, options, dict(files)))
            if language == "sh":
                unstarted -= set(code.split())
    if unstarted:
        raise ValueError(f"no command starts {', '.join(sorted(unstarted))}")
    if re.search("```|~~~", prose_of(text)):
        raise ValueError("a block has no end")
    return samples


def prose_of(text):
    return _BLOCK.sub("", text)


def links_of(text):
    return re.findall(r"\]\(([^)\s]+)\)", prose_of(text))


def anchors_of(text):
    """As GitHub makes them."""
    anchors = []
    for heading in re.findall(r"(?m)^#+ (.+)", prose_of(text)):
        anchor = re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-")
        repeats = sum(bool(re.fullmatch(rf"{anchor}(-\d+)?", other)) for other in anchors)
        anchors.append(f"{anchor}-{repeats}" if repeats else anchor)
    return anchors
