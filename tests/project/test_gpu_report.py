"""`gpu_report.py` at its tiny size, and the manual's tables that come from a stored report."""

import json
import math
import sys
import time

import pytest
import torch
import torch.distributed as dist

from benchmarks import gpu_report
from helpers import CPU, ROOT, run_command
from launching import run_benchmark
from support.mirror_group import init_mirror_group
from support.ranks import run_ranks


def test_the_tiny_report_has_every_section(tmp_path):
    script = ROOT / "scripts/benchmarks/gpu_report.py"
    path = tmp_path / "new/gpu.json"
    result = run_command(sys.executable, script, "--tiny", "--out", path, cwd=tmp_path)
    assert result.returncode == 0, result.stdout
    report = json.loads(path.read_text())
    assert not report["errors"] and not report["tests"]["failed"]
    assert len(report["tests"]["passed"]) + sum(report["tests"]["skipped"].values()) > 100
    (kernels,) = report["kernels"]
    assert kernels["copy_bytes_per_second"] > 0 and kernels["kernels"][0]["launches"] > 0
    sent = {row["method"]: row["bytes_sent"] for row in report["training"]}
    assert sent["no-op"] == 0 and sent["bf16"] == pytest.approx(8 * sent["default"], rel=0.02)
    assert run_benchmark("gpu_report", "--table", path) in result.stdout


def test_a_section_that_fails_or_hangs_is_reported(tmp_path):
    failed = gpu_report._run_python(["-c", "raise SystemExit('no driver')"], 60, tmp_path / "log")
    assert failed == "Exit code 1.\nno driver\n"
    timed_out = gpu_report._run_python(["-c", "import time; time.sleep(900)"], 1, tmp_path / "log")
    assert timed_out.startswith("Stopped after 1 s")


def time_transfer():
    dist.destroy_process_group()
    group = init_mirror_group(CPU)
    tensor = torch.ones(250_000)
    group.gigabits = 0.04
    started = time.monotonic()
    dist.all_reduce(tensor)
    return time.monotonic() - started, group.bytes_sent, math.fsum(tensor.tolist())


def test_the_simulated_link_delays_and_counts_its_bytes():
    ((seconds, bytes_sent, total),) = run_ranks(time_transfer, 1)
    assert seconds >= 0.2 and bytes_sent == 1_000_000 and total == 500_000


def test_the_manual_shows_the_stored_report():
    tables = run_benchmark("gpu_report", "--table", ROOT / "docs/results/gpu.json")
    assert "|---|" in tables and tables in (ROOT / "docs/benchmarks.md").read_text()
