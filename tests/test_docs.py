"""The manual's examples run, in order, and its links lead somewhere."""

import re
import runpy
import shlex
from pathlib import Path

import pytest

import jax_extract as jx
from support import cli

ROOT = Path(__file__).parents[1]
PAGES = {
    page.relative_to(ROOT).as_posix(): page
    for page in [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
}


def examples(page):
    """Python blocks, and the jax-extract commands that need no download."""
    for kind, code in re.findall(
        r"^```(python|sh)\n(.*?)^```", page.read_text("utf-8"), re.S | re.M
    ):
        if kind == "python":
            yield code
        elif "hf:" not in code:
            commands = (shlex.split(line, comments=True) for line in code.splitlines())
            yield from (words[1:] for words in commands if words[:1] == ["jax-extract"])


@pytest.mark.parametrize("name", [name for name, page in PAGES.items() if list(examples(page))])
def test_examples_run(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    namespace = {}
    for example in examples(PAGES[name]):
        if isinstance(example, str):
            exec(example, namespace)
        else:
            outcome = cli(*example)
            assert outcome.exit_code == 0, outcome.output


@pytest.mark.parametrize("name", PAGES)
def test_links_lead_somewhere(name):
    for file, anchor in re.findall(
        r"\]\((?!http)([^)#\s]*)#?([^)\s]*)\)", PAGES[name].read_text("utf-8")
    ):
        target = PAGES[name].parent / (file or PAGES[name].name)
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]


def test_the_reference_is_current_and_has_every_public_name():
    builder = runpy.run_path(str(ROOT / "docs" / "build_reference.py"))
    assert builder["page"]() == builder["PAGE"].read_text("utf-8"), "run `make docs`"
    assert sorted(name for names in builder["SECTIONS"].values() for name in names) == jx.__all__
