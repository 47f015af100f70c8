"""The import hook that every Python process of the environment runs, against a stub DeepSpeed."""

import subprocess
import sys
import zipfile

import pytest

from helpers import ROOT

DEEPSPEED_STUB = """
class DeepSpeedEngine:
    def __init__(self, config_class=None):
        print("built")
"""
ACTIVATION_MODULE = "def install_activation():\n    print('activated')"
PREAMBLE = """
import importlib, importlib.machinery, importlib.util, sys, types
import _vcllm_comm_startup as startup
startup.install_finder()
"""
OTHER_FINDERS = {
    "none": "",
    "installed twice": "startup.install_finder()",
    "without find_spec": "sys.meta_path.insert(1, object())",
    "with three required arguments": """
class Strict:
    def find_spec(self, fullname, path, target):
        return None
sys.meta_path.insert(1, Strict())
""",
    "delegating to all others": """
class Delegating:
    def find_spec(self, fullname, path=None, target=None):
        other_finders = (finder for finder in sys.meta_path if finder is not self)
        specs = (finder.find_spec(fullname, path, target) for finder in other_finders)
        return next(filter(None, specs), None)
sys.meta_path.insert(1, Delegating())
""",
    "called by keyword": "sys.meta_path[0].find_spec(fullname='deepspeed', path=None, target=None)",
    "wrapt": "import wrapt; wrapt.register_post_import_hook(id, 'deepspeed')",
    "probed first": "assert importlib.util.find_spec('deepspeed').origin",
}


def run_python(directory, code, files):
    for name, content in files.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_text(content)
    (directory / "_vcllm_comm_startup.py").write_text((ROOT / "_vcllm_comm_startup.py").read_text())
    # -S skips the installed hook, and the installed packages go last on the path.
    setup = f"import sys; sys.path += {[path for path in sys.path if 'site-packages' in path]}"
    command = [sys.executable, "-S", "-E", "-c", f"{setup}{PREAMBLE}{code}"]
    result = subprocess.run(command, cwd=directory, capture_output=True, text=True)
    return result.stdout.split(), result.stderr


def create_files(activation_source=ACTIVATION_MODULE):
    package = dict.fromkeys(["vcllm_comm/__init__.py", "vcllm_comm/deepspeed/__init__.py"], "")
    return package | {
        "deepspeed/__init__.py": DEEPSPEED_STUB,
        "vcllm_comm/deepspeed/activation.py": activation_source,
    }


@pytest.mark.parametrize("finder", OTHER_FINDERS)
def test_the_plugin_is_activated_once_beside_other_finders(tmp_path, finder):
    code = f"""{OTHER_FINDERS[finder]}
import deepspeed
assert type(deepspeed.__loader__) is importlib.machinery.SourceFileLoader
assert deepspeed.__spec__.loader is deepspeed.__loader__
importlib.invalidate_caches()
importlib.reload(deepspeed)
"""
    assert run_python(tmp_path, code, create_files()) == (["activated"], "")


def test_a_shared_loader_is_not_modified(tmp_path):
    with zipfile.ZipFile(tmp_path / "bundle.zip", "w") as bundle:
        bundle.writestr("deepspeed.py", DEEPSPEED_STUB)
    files = create_files()
    del files["deepspeed/__init__.py"]
    code = """
sys.path.insert(0, "bundle.zip")
import deepspeed
assert "exec_module" not in vars(deepspeed.__loader__)
"""
    assert run_python(tmp_path, code, files) == (["activated"], "")


@pytest.mark.parametrize("name", ["deepspeed.py", "deepspeed/config.json", "unrelated.py"])
def test_plugin_is_not_loaded_without_the_real_deepspeed(tmp_path, name):
    code = """
sys.path[1:] = [path for path in sys.path[1:] if "site-packages" not in path]
try:
    import deepspeed
except ModuleNotFoundError as error:
    assert error.name == "deepspeed"
print("vcllm_comm" in sys.modules)
"""
    assert run_python(tmp_path, code, {name: ""}) == (["False"], "")


@pytest.mark.parametrize("error", ["ImportError", "OSError"])
def test_import_failure_raises_only_for_an_engine_with_a_block(tmp_path, error):
    code = """
import deepspeed
for settings in ({}, {"vcllm": False}, {"vcllm": {}}):
    deepspeed.DeepSpeedEngine(config_class=types.SimpleNamespace(_param_dict=settings))
"""
    output, errors = run_python(tmp_path, code, create_files(f"raise {error}('no libfoo')"))
    assert output == ["built", "built"]
    assert f"vcllm-comm does not load: {error}('no libfoo'). Reinstall" in errors
