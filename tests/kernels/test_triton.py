"""Tests of the Triton kernels that need no GPU."""

import sys

import pytest

from helpers import IMPORT_ENVIRONMENT, ROOT
from launching import launch_command

SCRIPTS = ROOT / "tests/kernels"


@pytest.mark.timeout(900)
def test_interpreted_triton_kernels_match_and_train_with_cpu_kernels():
    checks = "check_tiny_tiles", "check_large_tiles", "check_several_senders", "check_training"
    assert "passed" in launch_command(
        sys.executable, SCRIPTS / "run_interpreter.py", *checks, env=IMPORT_ENVIRONMENT
    )


@pytest.mark.timeout(900)
def test_a_step_compiles_for_an_h100():
    output = launch_command(
        sys.executable, SCRIPTS / "compile_for_gpus.py", "90:aligned", env=IMPORT_ENVIRONMENT
    )
    assert "sm90: 44 launches" in output


@pytest.mark.timeout(900)
def test_kernels_compile_within_each_gpus_shared_memory():
    """Video's `max_rank` needs the most shared memory. sm80 and sm86 compile as sm89 does."""
    targets = [f"{capability}:unaligned:matmul" for capability in (75, 89, 100, 120)]
    output = launch_command(
        sys.executable, SCRIPTS / "compile_for_gpus.py", *targets, env=IMPORT_ENVIRONMENT
    )
    assert output.count(": 7 launches") == 4
