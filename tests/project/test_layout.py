"""Imports between the package's layers run in one direction."""

import ast
from importlib.util import resolve_name

from helpers import ROOT

PACKAGE = ROOT / "vcllm_comm"
LAYERS = [
    {"__init__", "__main__", "cli", "run"},
    {"launcher"},
    {"accelerate", "hf", "lightning"},
    {"trainers", "inference"},
    {"registration"},
    {"ddp", "deepspeed", "fsdp", "pipeline", "weights"},
    {"methods"},
    {"keywords", "parameters"},
    {"checkpoint"},
    {"exchange"},
    {"network"},
    {"codec", "config"},  # The settings name the codecs that are registered.
    {"kernels"},
    {"compat", "stats"},
    {"errors"},
]
"""A layer may import those after it."""
ADAPTERS = next(layer for layer in LAYERS if "ddp" in layer)


def iterate_imported_names(path):
    """Yield the absolute, dotted name of everything that the file at `path` imports."""
    package = ".".join(path.relative_to(ROOT).parts[:-1])
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{module}.{alias.name}" for alias in node.names)


def find_layer_imports():
    """Return a file for each pair of top-level importer and imported package or module."""
    imports = {}
    for path in PACKAGE.rglob("*.py"):
        importer = path.relative_to(PACKAGE).with_suffix("").parts[0]
        for name in iterate_imported_names(path):
            package, part, *_ = f"{name}.__init__".split(".")
            if package == "vcllm_comm" and part != importer:
                is_module = (PACKAGE / part).is_dir() or (PACKAGE / f"{part}.py").exists()
                imports[importer, part if is_module else "__init__"] = path
    return imports


def test_imports_run_from_adapters_through_exchange_and_codec_to_kernels():
    depth = {part: index for index, layer in enumerate(LAYERS) for part in layer}
    tops = {path.relative_to(PACKAGE).parts[0] for path in PACKAGE.rglob("*.py")}
    assert {top.removesuffix(".py") for top in tops} == set(depth)
    imports = find_layer_imports()
    assert {
        ("ddp", "methods"),
        ("methods", "exchange"),
        ("exchange", "codec"),
        ("codec", "kernels"),
    } <= set(imports)
    for (importer, imported), path in imports.items():
        assert depth[importer] <= depth[imported], f"{path} imports {imported}"
        assert not {importer, imported} <= ADAPTERS, f"{path} imports {imported}"


def test_trainers_and_launcher_import_no_implementation_of_sync_method():
    forbidden_packages = ("vcllm_comm.methods.every_step", "vcllm_comm.methods.local_steps")
    paths = [*PACKAGE.glob("trainers/**/*.py"), *PACKAGE.glob("launcher/**/*.py")]
    imports = [(path, name) for path in paths for name in iterate_imported_names(path)]
    assert "vcllm_comm.methods.base.SyncMethod" in {name for _, name in imports}
    for path, name in imports:
        assert not name.startswith(forbidden_packages), f"{path} imports {name}"
        assert not name.endswith((".HookState", ".ShardedState", ".LocalState")), path
