import json
import os
import re
import sys
import time
from dataclasses import replace
from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from benchmarks import link, losses, many_machines, race
from helpers import CPU, ROOT, random_tensor, run_command, skip_or_fail_in_ci
from launching import (
    TEXT,
    TORCHRUN,
    launch_command,
    run_benchmark,
    run_on_two_ranks,
    save_tiny_model,
)
from support.network import Network
from support.ranks import read_bytes_at_barrier, run_ranks
from support.workloads import language
from support.workloads.sharding import shard_workload
from support.workloads.training import compute_held_out_loss

DDP_EXAMPLE = ROOT / "scripts/examples/train_ddp.py"


def run_ddp_example(*arguments, launcher=run_on_two_ranks):
    output = launcher(DDP_EXAMPLE, *arguments)
    rows = re.findall(r"^(\S.{0,18}\S)  +(\S+) +(\S+)$", output, re.MULTILINE)
    return {name.strip(): values for name, *values in rows}, output


def test_ddp_example():
    arguments = ["--steps", "40", "--config", ROOT / "configs/default.json"]
    table, output = run_ddp_example(*arguments, launcher=partial(launch_command, *TORCHRUN))
    compressed, uncompressed = map(float, table["held-out loss"])
    assert compressed < 3.5 and compressed == pytest.approx(uncompressed, rel=0.02)
    assert 1.95 < float(table["bits a value, sent"][0]) < 2.1
    assert table["identical replicas"] == ["yes", "yes"]
    assert "step   20/40" in output and "Projected to 100 Mbit/s" in output
    added_seconds = float(table["seconds, projected"][1]) - float(table["seconds"][1])
    assert added_seconds == pytest.approx(float(table["MB sent by rank 0"][1]) / 12.5, abs=1.1)


def test_ddp_example_with_local_steps():
    table, output = run_ddp_example("--steps", "25", "--config", ROOT / "configs/internet.json")
    assert float(table["held-out loss"][0]) < 4 and float(table["bits a value, sent"][0]) < 0.4
    assert table["identical replicas"] == ["yes", "yes"] and "every 10 steps" in output


def test_ddp_example_on_a_text_file_and_a_hugging_face_model(tmp_path):
    save_tiny_model(tmp_path)
    table, _ = run_ddp_example("--steps", "5", "--text", TEXT, "--model", tmp_path, "--bits", "3")
    assert 2.95 < float(table["bits a value, sent"][0]) < 3.3
    assert table["identical replicas"] == ["yes", "yes"]


def test_ddp_example_requires_torchrun():
    result = run_command(sys.executable, DDP_EXAMPLE)
    assert result.returncode == 2
    assert "launch with: torchrun" in result.stdout


def test_the_convergence_benchmark_measures_resumes_and_reports(tmp_path, network_namespace):
    command = ["convergence", "--out", tmp_path, "--workloads", "digits", "--steps", "30"]
    command += ["--seeds", "1", "--methods"]
    run_benchmark(*command, "quant-2")
    output = run_benchmark(*command, "quant-2", "fp16")
    assert re.findall(r"^digits (\S+) .* s$", output, re.MULTILINE) == ["fp16"]
    rows = json.loads((tmp_path / "convergence.json").read_text())["runs"]
    bits = {row["method"]: row["wire_bits"] for row in rows}
    assert bits == pytest.approx({"exact": 32, "fp16": 16, "quant-2": 2.5}, abs=0.7)
    assert (tmp_path / "convergence.png").read_bytes().startswith(b"\x89PNG")

    with pytest.raises(SystemExit, match="is from another text"):
        run_benchmark(*command, "fp16", "--text", ROOT / "README.md")


def train_on_digits(methods):
    return {
        name: losses.train_on_rank(losses.Run("digits", name, 0, 2, 30), b"") for name in methods
    }


def test_peers_and_ablations_train_within_their_wire_bits(network_namespace):
    max_bits = {"vcllm-2": 3.5, "powersgd-3": 2.5, "sign": 2.5, "int4": 5.5, "paper": 3.5}
    # "no-prediction" patches the package for the rest of the process, so it comes last.
    max_bits |= {"quant-1": 2.5, "no-prediction": 2.5}
    rows = run_ranks(train_on_digits, 2, [*max_bits], isolated=True)[0]
    for method, row in rows.items():
        assert 0.5 < row["wire_bits"] < max_bits[method], method
        assert row["identical"] and row["loss"] < 2.1, method
    assert len({row["loss"] for row in rows.values()}) == len(rows)


def test_hsdp_benchmark_counts_only_cross_machine_bytes(network_namespace):
    uncompressed, compressed = (
        losses.measure_run(losses.Run("small", name, 0, 4, 3), TEXT.read_bytes())
        for name in ("hsdp", "hsdp-2")
    )
    assert (
        uncompressed["wire_bits"] == pytest.approx(16, rel=0.05)
        and 1 < compressed["wire_bits"] < 1.5
    )


def test_fsdp_example_on_a_hugging_face_model(tmp_path):
    script = ROOT / "scripts/examples/train_fsdp.py"
    output = run_on_two_ranks(
        script, "--steps", "5", "--model", save_tiny_model(tmp_path), "--text", TEXT
    )
    assert float(re.search(r"took (\S+)x fewer", output)[1]) > 6
    assert abs(float(re.search(r": (\S+)%", output)[1])) < 1


def evaluate_three_batches():
    torch.manual_seed(0)
    workload = language.create_gpt_workload("small", language.read_text(None), 1, CPU)
    workload = replace(workload, held_out=workload.held_out[:3])
    expected = sum(workload.model(*batch).item() for batch in workload.held_out) / 3
    return compute_held_out_loss(shard_workload(workload)), expected


def test_sharded_held_out_loss_with_uneven_batch_count():
    for loss, expected in run_ranks(evaluate_three_batches, 2):
        assert loss == pytest.approx(expected, rel=1e-5)


def test_pipeline_example():
    output = run_on_two_ranks(
        ROOT / "scripts/examples/train_pipeline.py", "--steps", "20", "--text", TEXT
    )
    assert "took 8.0x fewer bytes" in output
    assert abs(float(re.search(r"against \S+: (\S+)%", output)[1])) < 1


def read_table_cells(*command):
    return [line.strip("|").split("|")[1:] for line in run_benchmark(*command).splitlines()[2:]]


def test_the_cache_benchmark(tmp_path):
    common = (
        "--model",
        save_tiny_model(tmp_path, width=128, context=512),
        "--text",
        TEXT,
        "--windows",
        1,
    )
    uncompressed, compressed = read_table_cells("kv_cache", *common, "--context", 512)
    assert float(compressed[0]) == pytest.approx(float(uncompressed[0]), rel=0.02)
    assert float(compressed[1].strip(" x")) > 5


def test_the_packed_benchmark(tmp_path):
    model = save_tiny_model(tmp_path, width=128, context=512)
    flags = ["--model", model, "--text", TEXT, "--peers", "--windows", 1, "--tokens", 512]
    with mock.patch("benchmarks.packed._run_in_new_process", lambda measure: measure()):
        lines = run_benchmark("packed", *flags, "--repeats", 1).splitlines()[-2:]
    uncompressed, compressed = ([*map(float, line.strip("|").split("|")[1:])] for line in lines)
    assert (
        compressed[2] == pytest.approx(uncompressed[2], rel=0.05)
        and compressed[2] != uncompressed[2]
    )
    assert compressed[0] > 100 and compressed[3] > 0


def test_the_link_benchmark(tmp_path, network_namespace):
    command = ["link", "--out", tmp_path, "--size", "small"]
    command += ["--links", "200", "0", "--methods", "quant-2", "--turns", "1", "--steps", "4"]
    output = run_benchmark(*command, "--text", TEXT, "--parts", "step_times", "losses")
    rows = json.loads((tmp_path / "link.json").read_text())["runs"]
    bits = {row["method"]: row["wire_bits"] for row in rows if row.get("megabits")}
    assert bits == pytest.approx({"exact": 32, "fp16": 16, "quant-2": 2}, rel=0.06)
    assert "| quant, bits=2 |" in output and (tmp_path / "link.png").exists()


def time_round_trip():
    before = read_bytes_at_barrier()
    started = time.monotonic()
    sent = random_tensor(100_000, seed=dist.get_rank())
    received = torch.empty(100_000)
    peer = 1 - dist.get_rank()
    if dist.get_rank() == 0:
        dist.send(sent, peer)
        dist.recv(received, peer)
    else:
        dist.recv(received, peer)
        dist.send(sent, peer)
    assert torch.equal(received, random_tensor(100_000, seed=peer))
    return time.monotonic() - started, read_bytes_at_barrier() - before


def test_the_relay_delays_packets_and_its_bytes_are_counted(network_namespace):
    if not os.access("/dev/net/tun", os.W_OK):
        skip_or_fail_in_ci("needs /dev/net/tun")
    seconds, sent = run_ranks(time_round_trip, 2, network=Network((1, 1), round_trip_ms=100))[0]
    assert seconds > 0.1 and sent == pytest.approx(400_000, rel=0.2)


def test_break_even_rate_is_interpolated():
    peer = {rate: 0.2 + 100 / rate for rate in (100, 1000, 0.5e4)}
    assert link.find_break_even(dict.fromkeys(peer, 0.4), peer) == pytest.approx(500)
    assert link.find_break_even(dict.fromkeys(peer, 9), peer) is None


def read_stored_rows(name):
    return json.loads((ROOT / f"docs/results/{name}.json").read_text())["runs"]


def read_manual():
    return (ROOT / "docs/benchmarks.md").read_text().replace("\N{MINUS SIGN}", "-")


def is_rounding(text, cell):
    """Whether the manual's `text` is the generated `cell`, to the precision of both."""
    texts = text, cell.strip(" x%")
    tolerance = sum(0.5 * 10 ** -len(number.partition(".")[2]) for number in texts)
    return abs(float(texts[0]) - float(texts[1])) < tolerance


def test_stored_results_produce_the_manuals_loss_tables():
    generated = [
        line.split("|")[1:]
        for rows in (
            read_stored_rows("convergence"),
            race.select_tuned_rows(read_stored_rows("race")),
            many_machines.select_tuned_rows(read_stored_rows("many_machines")),
        )
        for table in losses.tabulate_losses(rows)[0].values()
        for line in table.splitlines()[2:]
    ]
    # The pipeline's row comes from an example script, which stores no results.
    manual = re.sub(r"\| A pipeline .*", "", read_manual())
    wire_bits_column, ratio_column, loss_column = 1, 2, 4
    for column, pattern in (
        (ratio_column, r"\| ([\d.]+)x \| (\S+)% \|"),
        (wire_bits_column, r"\| ([\d.]+), (\S+)%"),
    ):
        figures = re.findall(pattern, manual)
        assert len(figures) > 20
        for traffic, loss in figures:
            assert any(
                is_rounding(traffic, cells[column]) and is_rounding(loss, cells[loss_column])
                for cells in generated
            ), (traffic, loss)


def test_stored_results_produce_the_manuals_speed_table():
    tables, _ = link.tabulate_results(read_stored_rows("link"))
    for line in tables["Seconds per step, by Mbit/s"].splitlines()[2:]:
        _, label, *seconds, _, _ = line.split("|")
        assert "No-op" in label or "|".join(seconds) in read_manual()
