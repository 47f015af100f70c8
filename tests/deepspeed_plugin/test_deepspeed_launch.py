"""Each way of enabling the plugin, under its usual launcher."""

import json
import re
import sys
from itertools import product
from pathlib import Path

import pytest

from deepspeed_helpers import DeepSpeedResults, build_engine, gather_weights, train_engine
from helpers import CODECS, ROOT, all_equal
from launching import (
    TEXT,
    TORCHRUN,
    find_free_port,
    launch_command,
    run_benchmark,
    run_on_two_ranks,
    save_tiny_model,
)

PRESETS = [p for p in sorted(ROOT.glob("configs/deepspeed/*.json")) if p.stem != "trainer"]
# DeepSpeed would load Inductor for an optimizer that these scripts do not use.
NO_COMPILER = {"TORCHDYNAMO_DISABLE": "1"}

UNEDITED_SCRIPT = """
import argparse, deepspeed, torch
from neighbour import WIDTH

deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # Avoids a slow build.
parser = deepspeed.add_config_arguments(argparse.ArgumentParser())
parser.add_argument("--local_rank", type=int)
model = torch.nn.Linear(WIDTH, WIDTH)
optimizer = torch.optim.AdamW(model.parameters())
engine, *_ = deepspeed.initialize(parser.parse_args(), model, optimizer)
for _ in range(3):
    engine.backward(engine(torch.randn(12, WIDTH, device=engine.device)).square().mean())
    engine.step()
if __name__ == "__main__":
    print(f"ratio {engine.vcllm.stats().compression_ratio}\\n", end="")
"""

ACCELERATE_SCRIPT = """
import sys, accelerate, torch
from support.workloads.engine import import_deepspeed

import_deepspeed()
plugin = accelerate.DeepSpeedPlugin(hf_ds_config=sys.argv[1])
accelerator = accelerate.Accelerator(deepspeed_plugin=plugin)
model = torch.nn.Linear(256, 256)
model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters()))
for _ in range(3):
    accelerator.backward(model(torch.randn(12, 256, device=model.device)).square().mean())
    optimizer.step()
print(f"ratio {model.vcllm.stats().compression_ratio}\\n", end="")
"""


def assert_both_ranks_compressed(output):
    assert output.count("vcllm-comm compresses 65792 of 65792 gradient values to 2 bits") == 1
    ratios = [float(ratio) for ratio in re.findall(r"ratio ([\d.]+)", output)]
    assert len(ratios) == 2 and min(ratios) > 10
    assert "compressed nothing" not in output


@pytest.mark.parametrize("launcher", ["torchrun", "deepspeed"])
def test_unedited_script_is_compressed(tmp_path, launcher):
    """Under torchrun only the block enables the plugin. Under deepspeed only the launcher does."""
    settings = json.loads((ROOT / "configs/deepspeed/zero2.json").read_text())
    if launcher == "deepspeed":
        del settings["vcllm"]
    (tmp_path / "ds.json").write_text(json.dumps(settings))
    (tmp_path / "train.py").write_text(UNEDITED_SCRIPT)
    (tmp_path / "neighbour.py").write_text("WIDTH = 256")
    command = TORCHRUN
    if launcher == "deepspeed":
        command = [Path(sys.executable).with_name("deepspeed"), "--num_accelerators", "2"]
        command += ["--master_port", str(find_free_port()), "--module", "vcllm_comm.run"]
    arguments = [tmp_path / "train.py", "--deepspeed_config", tmp_path / "ds.json"]
    output = launch_command(*command, *arguments, env=NO_COMPILER)
    assert_both_ranks_compressed(output)
    assert "at ZeRO-2" in output
    assert output.count("x fewer bytes in 3 steps") == (launcher == "deepspeed")


def test_block_enables_compression_under_accelerate(tmp_path):
    (tmp_path / "train.py").write_text(ACCELERATE_SCRIPT)
    output = run_on_two_ranks(tmp_path / "train.py", ROOT / "configs/deepspeed/zero2.json")
    assert_both_ranks_compressed(output)


def test_trainer_example_trains_and_saves(tmp_path):
    arguments = ["--model", save_tiny_model(tmp_path), "--text", TEXT, "--out", tmp_path / "out"]
    output = run_on_two_ranks(
        ROOT / "scripts/examples/train_trainer.py", *arguments, "--steps", "20"
    )
    assert float(re.search(r"20 steps, on ([\d.]+)x fewer", output)[1]) > 6
    first, last = map(float, re.findall(r"'loss': '?([\d.]+)", output))
    assert last < first
    assert len(list(tmp_path.glob("out/checkpoint-20/*/vcllm_rank[01].pt"))) == 2


def test_deepspeed_example_trains():
    output = run_on_two_ranks(ROOT / "scripts/examples/train_deepspeed.py", "--steps", "20")
    table = dict(re.findall(r"^(\S.{0,18}\S)  +(\S+)$", output, re.MULTILINE))
    assert float(table["held-out loss"]) < 4 and table["identical replicas"] == "yes"
    assert float(table["MB sent by rank 0"]) < float(table["MB uncompressed"]) / 8


def train_with_preset(path, codec):
    settings = json.loads(path.read_text())
    engine = build_engine(settings, settings["vcllm"] | {"codec": codec})
    first, last = train_engine(engine, range(1)), train_engine(engine, range(1, 10))
    return last / first, engine.vcllm.stats().compression_ratio, gather_weights(engine)


def test_every_preset_trains():
    cases = {case: (train_with_preset, *case) for case in product(PRESETS, CODECS)}
    outcomes = DeepSpeedResults(cases)
    assert len(PRESETS) >= 6
    for case in cases:
        loss_ratios, byte_ratios, replicas = zip(*outcomes[case], strict=True)
        assert max(loss_ratios) < 0.9 and min(byte_ratios) > 6 and all_equal(replicas), case


def test_the_benchmark_of_deepspeed_methods(tmp_path, network_namespace):
    command = ["convergence", "--out", tmp_path, "--seeds", "1"]
    run_benchmark(*command, "--workloads", "small", "--steps", "4", "--methods", "zero2-3-weights")
    baseline, compressed = json.loads((tmp_path / "convergence.json").read_text())["runs"]
    assert baseline["wire_bits"] > 30 and compressed["wire_bits"] < 4 and compressed["identical"]
