"""The manual's links lead somewhere, and its examples name only what exists."""

import ast
import inspect
import re
import shlex
from functools import reduce
from pathlib import Path

import pytest
import typer

import weightsmith as ws
from weightsmith.cli.app import app

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]
COMMANDS = typer.main.get_command(app).commands


def found(pattern, pages=PAGES):
    flags = re.MULTILINE | re.DOTALL
    return [(page, each) for page in pages for each in re.findall(pattern, page.read_text("utf-8"), flags)]


def anchors(page):
    return {
        re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for _, title in found(r"^#+ (.*?)$", [page])
    }


def test_every_link_leads_to_a_file_and_a_heading():
    for page, (path, anchor) in found(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)"):
        target = page.parent / path if path else page
        assert target.exists(), f"{page.name}: {path}"
        assert not anchor or anchor in anchors(target), f"{page.name}: {path}#{anchor}"


def test_every_path_that_contributors_are_given_exists():
    pages = [ROOT / f"docs/{name}.md" for name in ("architecture", "quantiser", "developing")]
    for page, path in found(r"`(\w+/[\w/.]*)`", pages):
        exists = (ROOT / path).exists() or (ROOT / "src/weightsmith" / path).exists()
        assert exists or path.startswith("build/"), f"{page.name}: {path}"


def test_every_command_parses():
    examples = found(r"^(?:\$ )?weightsmith (\w(?:\\\n|[^\n|])*)")
    assert len(examples) > 50
    for _, example in examples:
        verb, *arguments = shlex.split(example.replace("\\\n", ""), comments=True)
        if "--show-rules" not in arguments:  # which acts as it is parsed
            COMMANDS[verb].make_context(verb, [each.strip("[]") for each in arguments])


@pytest.mark.parametrize(
    "page", [page for page in PAGES if found("```python", [page])], ids=lambda page: page.name
)
def test_python_examples_import_what_exists_and_call_it_by_its_signature(page):
    tree, names = ast.parse("".join(code for _, code in found(r"^```python\n(.*?)^```", [page]))), {"ws": ws}
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom) and node.module.startswith("weightsmith"):
            exec(ast.unparse(node), names)
    for call in (node for node in ast.walk(tree) if isinstance(node, ast.Call)):
        first, *rest = (name := ast.unparse(call.func)).split(".")
        if first in names and "(" not in name:
            signature = inspect.signature(reduce(getattr, rest, names[first]))
            signature.bind(*call.args, **{each.arg: each.value for each in call.keywords})
