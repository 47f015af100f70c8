"""docs/patches.md lists exactly the attributes that the package patches."""

import ast
import re

from helpers import ROOT

SOURCES = [path.read_text() for path in (ROOT / "vcllm_comm").rglob("*.py")]
TABLES = (ROOT / "docs/patches.md").read_text().partition("## Outside")[0]
DOCUMENTED_NAMES = {
    path.rpartition(".")[2]
    for row in TABLES.splitlines()
    if row.startswith("| `")
    for path in re.findall(r"`([\w.]+)`", row.split("|")[1])
}


def find_patched_names():
    """Return the string literals that the package passes to `PatchSet` as attribute names."""
    calls = (node for source in SOURCES for node in ast.walk(ast.parse(source)))
    return {
        re.sub(r"^_[A-Z]\w+?(?=__)", "", call.args[1].value)  # Undo private name mangling.
        for call in calls
        if isinstance(call, ast.Call)
        and getattr(call.func, "attr", "") in ("wrap_method", "surround_method", "set_attribute")
        and isinstance(call.args[1], ast.Constant)
    }


def test_every_patched_attribute_is_documented():
    names = find_patched_names()
    assert "_pre_forward" in names and names <= DOCUMENTED_NAMES


def test_every_documented_attribute_is_named_in_the_package():
    text = "".join(SOURCES)
    assert [name for name in DOCUMENTED_NAMES if f'{name}"' not in text] == []
