"""The documentation's examples run, its command lines parse, and its links lead somewhere."""

import re
import shlex
from pathlib import Path

import pytest

from sepconv.bench.workload_file import read_workload_file
from sepconv.cli import command_parser

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]
BLOCK = re.compile(r"^ *```(\w*)\n(.*?)^ *```$", re.DOTALL | re.MULTILINE)
# What may stand before a subcommand
COMMAND = re.compile(r"(?:sepconv|.* -m sepconv|nox -s(?= bench)) (.*)")


def blocks(page, language):
    return [text for kind, text in BLOCK.findall(page.read_text("utf-8")) if kind == language]


def pages_with(language):
    pages = [page for page in PAGES if blocks(page, language)]
    assert pages
    return pytest.mark.parametrize("page", pages, ids=lambda page: page.name)


def prose(page):
    return BLOCK.sub("", page.read_text("utf-8"))


@pages_with("python")
def test_examples_run(page, monkeypatch):
    monkeypatch.delenv("SEPCONV_EMULATE")
    monkeypatch.chdir(ROOT)
    names = {}
    for example in blocks(page, "python"):
        if example.startswith(("import ", "from ")):  # any other continues the one before it
            names = {}
        exec(example, names)


@pages_with("sh")
def test_command_lines_parse(page):
    for line in "".join(blocks(page, "sh")).splitlines():
        if command := COMMAND.fullmatch(line.strip()):
            words = shlex.split(command[1], comments=True)
            command_parser().parse_args([word for word in words if word != "--"])


@pages_with("toml")
def test_workload_files_load(page, tmp_path):
    for text in blocks(page, "toml"):
        (path := tmp_path / "layers.toml").write_text(text)
        assert len(read_workload_file(path)) == text.count("[[workload]]")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", prose(page)):
        target = page.parent / file if file else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", prose(target), re.MULTILINE)
            assert anchor in [
                re.sub(r"[^\w -]", "", it).lower().replace(" ", "-") for it in headings
            ]
