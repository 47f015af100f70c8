import pkgutil
import shutil
import sys

from helpers import ROOT, run_command

PIP = [sys.executable, "-m", "pip", "--quiet"]
ROUND_TRIP_SCRIPT = """
import torch, vcllm_comm
tensor = torch.randn(200, 200)
data = vcllm_comm.compress(tensor, bits=3)
assert len(data) < tensor.nbytes / 10 and (vcllm_comm.decompress(data) - tensor).std() < 0.3
print(vcllm_comm.__file__)
"""
IMPORT_SCRIPT = """
import logging, os, sys, threading, warnings, torch

def take_snapshot():
    logger = logging.getLogger("vcllm_comm")
    return (
        dict(os.environ), list(warnings.filters), threading.active_count(), torch.get_num_threads(),
        torch.get_rng_state().tolist(), torch.cuda.is_initialized(), logging.root.handlers[:],
        logger.handlers[:], logger.level,
    )

before = take_snapshot()
import vcllm_comm
assert take_snapshot() == before
assert not {"av", "deepspeed", "numba", "PyNvVideoCodec", "transformers"} & set(sys.modules)
"""


def run_and_check(*command, **options):
    result = run_command(*command, **options)
    assert result.returncode == 0, result.stdout
    return result.stdout


def copy_numba_cache(site):
    """Copy Numba's cache, which saves a minute, and the source mtimes that validate it."""
    for path in ROOT.glob("vcllm_comm/**/*.py"):
        shutil.copystat(path, site / path.relative_to(ROOT))
    for path in ROOT.glob("vcllm_comm/**/*.nb[ic]"):
        shutil.copy(path, site / path.relative_to(ROOT))


def test_package_installs_from_git_and_works_outside_the_checkout(tmp_path):
    """pip builds a wheel first, so this tests the wheel too."""
    checkout, site = tmp_path / "project", tmp_path / "site"
    ignored = shutil.ignore_patterns(".*", "build", "*.egg-info", "__pycache__")
    shutil.copytree(ROOT, checkout, ignore=ignored)
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.com"]
    for command in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "Test"]):
        run_and_check("git", *identity, *command, cwd=checkout)
    run_and_check(*PIP, "install", "--no-deps", "--target", site, f"git+{checkout.as_uri()}")

    assert {path.name.split("-")[0] for path in site.iterdir()} - {"__pycache__"} == {
        "bin",
        "vcllm_comm",
        "vcllm_comm.pth",
        "vcllm_comm.start",
        "_vcllm_comm_startup.py",
    }
    assert callable(pkgutil.resolve_name((site / "vcllm_comm.start").read_text().strip()))
    copy_numba_cache(site)
    run_options = {"cwd": tmp_path, "env": {"PYTHONPATH": str(site)}}
    assert str(site) in run_and_check(sys.executable, "-c", ROUND_TRIP_SCRIPT, **run_options)
    assert "software h264  works" in run_and_check(site / "bin/vcllm-comm", "doctor", **run_options)


def test_a_process_without_deepspeed_imports_one_small_module():
    code = (
        "import sys; print([name for name in sys.modules if name.lstrip('_').startswith('vcllm')])"
    )
    assert run_and_check(sys.executable, "-c", code).strip() == "['_vcllm_comm_startup']"


def test_importing_changes_nothing_and_loads_no_codec():
    run_and_check(sys.executable, "-c", IMPORT_SCRIPT)
