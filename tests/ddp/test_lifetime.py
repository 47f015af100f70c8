"""Real processes that are interrupted, restarted or run for many steps."""

import os
import re
import signal
import subprocess
import sys
import time

import pytest
import torch

from helpers import CODECS, IMPORT_ENVIRONMENT, ROOT, all_equal
from launching import TORCHRUN, launch_command, run_benchmark

INTERRUPT_SCRIPT = """
import atexit, signal, sys, threading, time
signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job inherits "ignore".

@atexit.register  # Registered first, so it runs last.
def count_remaining_resources():
    from support import usage
    print("left", threading.active_count(), usage.measure_resources()["coders"], flush=True)

import torch.distributed as dist
from helpers import create_hooked_model, create_mlp, use_small_rounds, train_steps

rank, store, ending = int(sys.argv[1]), *sys.argv[2:]
dist.init_process_group("gloo", init_method=store, rank=rank, world_size=2)
with use_small_rounds():
    model, state = create_hooked_model(create_mlp(layers=8), {"bucket_cap_mb": 0.03})
train_steps(model, range(3))
print("ready", flush=True)
if "stuck" in ending and rank:
    time.sleep(1000)
if "backward" in ending:
    model.module[0].weight.register_hook(lambda _: time.sleep(1000))
train_steps(model, range(3 if ending == "normal" else 10**9))
"""


@pytest.mark.parametrize(
    "ending",
    ["normal", "Ctrl-C", "Ctrl-C, with a stuck rank", "Ctrl-C in backward, with a stuck rank"],
)
def test_an_exit_leaves_no_thread_or_encoder(tmp_path, ending):
    """The process group's timeout is 30 minutes, so a rank that waited for it would time out."""
    options = {"stdout": subprocess.PIPE, "text": True, "env": os.environ | IMPORT_ENVIRONMENT}
    arguments = [(tmp_path / "store").as_uri(), ending]
    processes = [
        subprocess.Popen([sys.executable, "-c", INTERRUPT_SCRIPT, rank, *arguments], **options)
        for rank in "01"
    ]
    try:
        for process in processes:
            assert "ready\n" in iter(process.stdout.readline, "")
        time.sleep(1)
        if ending == "Ctrl-C":
            processes[1].send_signal(signal.SIGINT)
        for rank, process in enumerate(processes):
            if ending != "normal" and (ending, rank) != ("Ctrl-C", 1):
                process.send_signal(signal.SIGINT)
            assert "left 1 0" in process.communicate(timeout=60)[0]
            assert process.returncode in ([0] if ending == "normal" else [1, -signal.SIGINT])
    finally:
        for process in processes:
            process.kill()


RESTART_SCRIPT = """
import os, sys, torch, torch.distributed as dist, torch.distributed.checkpoint as dcp
from helpers import flatten_tensors, create_hooked_model, create_mlp, train_steps

directory, codec, attempt = *sys.argv[1:], os.environ["TORCHELASTIC_RESTART_COUNT"]
# Gloo would find the first attempt's addresses in torchrun's store.
store, rank, world_size = next(dist.rendezvous("env://"))
store = dist.PrefixStore(attempt, store)
dist.init_process_group("gloo", store=store, rank=rank, world_size=world_size)
model, state = create_hooked_model(create_mlp(), {"bucket_cap_mb": 0.03}, codec=codec)
checkpoint = {"model": model, "vcllm": state}
if attempt == "0":
    train_steps(model, range(4))
    dcp.save(checkpoint, checkpoint_id=f"{directory}/saved")
else:
    dcp.load(checkpoint, checkpoint_id=f"{directory}/saved")
train_steps(model, range(4, 8))
assert state.stats().compression_ratio > 8
torch.save(flatten_tensors(model.parameters()), f"{directory}/attempt{attempt}-rank{rank}.pt")
dist.barrier()
if attempt == "0":
    if rank:
        os._exit(1)
    train_steps(model, [8])
"""


def test_torchrun_restart_from_distributed_checkpoint_is_bitwise_equal(tmp_path):
    (tmp_path / "train.py").write_text(RESTART_SCRIPT)
    command = [*TORCHRUN, "--max-restarts", "1", tmp_path / "train.py", tmp_path, "quant"]
    launch_command(*command, env=IMPORT_ENVIRONMENT)
    weights = [torch.load(path) for path in tmp_path.glob("attempt*.pt")]
    assert len(weights) == 4 and all_equal(weights)


@pytest.mark.parametrize("options", [[], ["--deepspeed"]], ids=["DDP", "DeepSpeed"])
def test_soak_script_passes(options):
    output = run_benchmark("soak", *options, "--steps", "20", "--fault-every", "2")
    for codec in CODECS:
        assert re.search(rf"{codec}: .*[1-9] slow encoders, [1-9] overflows", output)
    assert re.search(r"h264: .*[1-9] encoder failures", output) and "Passed" in output


def test_scaling_script_reports_time_and_memory():
    command = ["scaling", "--layers", "2", "--codecs", "quant"]
    _, _, size, nanoseconds, residual_megabytes, scratch_megabytes, _ = (
        run_benchmark(*command).splitlines()[-1].split("|")
    )
    assert size.strip() == "2 of 1024 x 1024" and float(nanoseconds) > 0
    assert int(residual_megabytes) == 8 and 0 < int(scratch_megabytes) < 200


def test_fuzz_script_decodes_or_rejects_every_case(tmp_path):
    command = [sys.executable, ROOT / "scripts/benchmarks/fuzz_packets.py", "--out", tmp_path]
    output = launch_command(*command, "--cases", "3000")
    decoded_count, rejected_count = map(
        int, re.findall(r"(\d+) decoded, (\d+) refused", output)[-1]
    )
    assert decoded_count > 50 and rejected_count > 1500 and decoded_count + rejected_count == 3000
