import sys
from unittest import mock

import pytest

from helpers import ROOT, run_command
from support import faults
from vcllm_comm import cli
from vcllm_comm.cli.selftest import engines, training


def test_selftest_runs_from_a_checkout_without_pyav(tmp_path):
    for package in ("av", "PyNvVideoCodec", "deepspeed", "tabulate"):
        (tmp_path / f"{package}.py").write_text("raise ImportError('hidden')")
    command = sys.executable, "-m", "vcllm_comm", "selftest", "--values", "1e6"
    result = run_command(*command, cwd=ROOT, env={"PYTHONPATH": str(tmp_path)})
    report = " ".join(result.stdout.split())
    assert result.returncode == 0 and "Nothing failed" in report, result.stdout
    assert "software h264 absent Software video needs PyAV" in report
    for line in ("software quant encodes passed", "software quant over gloo passed", "PowerSGD"):
        assert line in report


def test_selftest_fails_with_a_faulty_decoder(capsys):
    with (
        faults.zero_decoder_output("quant"),
        mock.patch.object(training, "check_training", return_value=[]),
        mock.patch.object(engines, "_SIDE", 128),
    ):
        assert cli.main(["selftest", "--values", "1"]) == 1
    assert "software quant decodes FAILED" in " ".join(capsys.readouterr().out.split())


@pytest.mark.parametrize("flag", [["--gpu", "99"], ["--values", "0"], ["--values", "nan"]])
def test_invalid_flags_exit_with_a_message(flag):
    with pytest.raises(SystemExit, match=r"no GPU 99|must be a number above 0"):
        cli.main(["selftest", *flag])
