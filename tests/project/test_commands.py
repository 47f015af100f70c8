"""Every command that the docs show, or that a release showed, accepts its documented flags."""

import ast
import io
import os
import re
import runpy
import sys
from contextlib import redirect_stdout
from unittest import mock

import pytest

from helpers import ROOT

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]
COMMAND_PATTERN = re.compile(
    r"(?:scripts/(?!recipes)(\S+)\.py|(?:vcllm-comm|-m vcllm_comm) (?=[a-z]))([^`#\n]*)"
)


def find_documented_flags():
    """Return the documented flags of each script and each `vcllm-comm` subcommand."""
    flags = {}
    for page in PAGES:
        for code in re.findall(r"```bash.*?```|(?<!`)`[^`\n]+`", page.read_text(), re.DOTALL):
            for script, arguments in COMMAND_PATTERN.findall(code):
                name = f"scripts/{script}.py" if script else arguments.split()[0]
                flags.setdefault(name, set()).update(re.findall(r"--[\w-]+", arguments))
    return {name: command_flags for name, command_flags in flags.items() if "support/" not in name}


@pytest.mark.parametrize(
    ("command", "flags"), find_documented_flags().items(), ids=find_documented_flags()
)
def test_command_accepts_its_documented_flags(command, flags):
    is_script = command.endswith(".py")
    path = ROOT / (command if is_script else "vcllm_comm/__main__.py")
    arguments = ["--help"] if is_script else [command, "--help"]
    with (
        mock.patch.object(sys, "argv", [str(path), *arguments]),
        mock.patch.object(sys, "path", [*sys.path]),
        redirect_stdout(io.StringIO()) as output,
        pytest.raises(SystemExit, match="0"),
    ):
        if is_script:
            runpy.run_path(str(path), run_name="__main__")
        else:
            runpy.run_module("vcllm_comm", run_name="__main__")
    # A script that turned on Triton's interpreter would change the later tests in this process.
    assert "TRITON_INTERPRET" not in os.environ
    assert {"--help", *flags} <= set(re.findall(r"--[\w-]+", output.getvalue()))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_relative_links_and_anchors_resolve(page):
    for path, anchor in re.findall(r"\]\((?!http)([^#)]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            titles = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            slugs = [re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles]
            assert anchor in slugs, f"{path}#{anchor}"


def test_messages_quoted_in_troubleshooting_exist_in_the_source():
    sources = (ast.parse(path.read_text()) for path in ROOT.glob("vcllm_comm/**/*.py"))
    nodes = (node for source in sources for node in ast.walk(source))
    strings = "\n".join(str(node.value) for node in nodes if isinstance(node, ast.Constant))
    cells = re.findall(r'^\| (".*?") \|', (ROOT / "docs/troubleshooting.md").read_text(), re.M)
    quotes = re.findall(r'"(.*?)"', " ".join(cells))
    assert len(quotes) > 10 and [quote for quote in quotes if quote not in strings] == []
