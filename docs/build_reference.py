"""Writes reference/api.md from the docstrings. `make docs` runs it, and a test keeps it current."""

import dataclasses
import enum
import inspect
import re
import textwrap
from pathlib import Path

import jax_extract as jx
import jax_extract_models

PAGE = Path(__file__).parent / "reference" / "api.md"
OPENING = """# API reference

The public names of `jax_extract`, usually imported as `jx`, and of the Flax targets in
`jax_extract_models`. Anything else may change. `make docs` builds this page from the docstrings.

Bad arguments raise `ValueError` or `TypeError`. Importing and calling leave x64, mpmath's precision
and logging as they were, and float64 works when you have x64 off.
"""
ORACLE = "from_jax from_batched from_mpmath from_checkpoint from_flax from_torch with_noise rounded"
MODEL = "W w v skip offset heads width outputs norm __call__ every_position describe"
# Each section's names, with the members of a class that are public.
SECTIONS = {
    "Black boxes": {"Oracle": f"{ORACLE} __call__"},
    "Recovering": dict.fromkeys(
        ["extract", "extract_replica", "extract_heads", "extract_transformer"], ""
    ),
    "Methods": dict.fromkeys(
        ["Unmixing", "Isolation", "IsolationByValue", "Fit", "Interpolation"], ""
    ),
    "Models": {
        "Attention": MODEL,
        "Transformer": "attention mlp units",
        "compare": "",
        "check": "",
    },
    "Replicas": {"Stack": "layers mlps describe", "Block": "", "MLP": "units outputs"},
    "Results": {"Result": "save", "Status": "", "ExtractionError": "", "load": "", "export": ""},
    "Experiments": {"fit_trials": "", "interpolation_trials": ""},
}


def signature(function):
    """Returns a call's arguments and defaults, without annotations."""
    parameters = [
        each.replace(annotation=each.empty)
        for each in inspect.signature(function).parameters.values()
        if each.name not in ("self", "parent", "name")
    ]
    return str(inspect.Signature(parameters))


def as_markdown(docstring):
    """Turns Args and Attributes into lists, and examples into code."""
    blocks = []
    for block in docstring.split("\n\n"):
        title, _, body = block.partition("\n")
        if title in ("Args:", "Attributes:", "Returns:", "Raises:"):
            items = re.split(r"\n(?=\S)", textwrap.dedent(body))
            items = (re.sub(r"^([\w, *]+):", r"`\1`:", " ".join(each.split())) for each in items)
            block = "\n".join([title, "", *(f"- {item}" for item in items)])
        elif block.startswith(">>>"):
            block = f"```pycon\n{block}\n```"
        blocks.append(block)
    return "\n\n".join(blocks)


def entry(name, value, members):
    """Yields the paragraphs for one public name."""
    yield f"### {name}"
    if not (name in ("Oracle", "Result") or isinstance(value, enum.EnumType)):
        yield f"    {name}{signature(value.__init__ if name[0].isupper() else value)}"
    yield as_markdown(inspect.getdoc(value))
    if dataclasses.is_dataclass(value) and name == "Result":
        yield "Its fields are listed under [The result](results.md#the-result)."
    for member in members.split():
        found = getattr(value, member)
        if isinstance(found, property):
            yield f"`{name}.{member}`: {inspect.getdoc(found)}"
        else:
            yield f"#### {name}.{member}".replace("__", r"\_\_")
            yield f"    {member}{signature(found)}"
            yield as_markdown(inspect.getdoc(found))


def page():
    paragraphs = [OPENING.strip()]
    for title, names in SECTIONS.items():
        paragraphs.append(f"## {title}")
        for name, members in names.items():
            paragraphs += entry(name, getattr(jx, name), members)
    paragraphs.append("## Flax targets")
    for name in jax_extract_models.__all__:
        paragraphs += entry(name, getattr(jax_extract_models, name), "")
    return "\n\n".join(paragraphs) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
