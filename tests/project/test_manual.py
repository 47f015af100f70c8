"""Runs the manual's examples as they are written, with the names that a reader would have."""

import itertools
import json
import os
import re
import shlex
import subprocess
import sys
import textwrap
from contextlib import chdir
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import transformers
from torch.distributed.fsdp import fully_shard
from torch.distributed.pipelining import Schedule1F1B
from torch.nn.parallel import DistributedDataParallel

import deepspeed_helpers
import vcllm_comm
from helpers import (
    CPU,
    IMPORT_ENVIRONMENT,
    ROOT,
    CaseResults,
    all_equal,
    all_gather_objects,
    compute_snr_db,
    create_hooked_model,
    create_mlp,
    flatten_tensors,
    gather_full_tensor,
    random_tensor,
    train_steps,
)
from launching import launch_command, save_tiny_model
from support import releases
from support.network import Network
from support.ranks import run_ranks
from vcllm_comm import cli

BLOCKS = {
    f"{page.stem} {language} {number}": textwrap.dedent(code)
    for page in (ROOT / "README.md", *ROOT.glob("docs/*.md"))
    for language in ("python", "json", "bash")
    for number, code in enumerate(
        re.findall(rf"```{language}\n(.*?) *```", page.read_text(), re.DOTALL), start=1
    )
}
SCRIPT = """
import torch, torch.distributed as dist
from helpers import flatten_tensors, create_mlp, train_steps
dist.init_process_group("gloo")
model = torch.nn.parallel.DistributedDataParallel(create_mlp())
train_steps(model, range(5))
print("sum", flatten_tensors(model.parameters()).sum().item(), flush=True)
"""
SHELL = IMPORT_ENVIRONMENT | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}


def execute_block(block, **names):
    """Run an example, and return its global names."""
    names |= {"torch": torch, "vcllm_comm": vcllm_comm, "rank": dist.get_rank(), "device": CPU}
    exec(BLOCKS[block], names)
    return SimpleNamespace(**names)


def create_loop_names(model):
    optimizer, losses = torch.optim.SGD(model.parameters(), 1.0), []
    return {
        "model": model,
        "optimizer": optimizer,
        "losses": losses,
        "train_step": lambda batch: losses.extend(train_steps(model, [batch], optimizer)),
    }


def check_training(model, state, losses, min_ratio):
    assert losses[-1] < losses[0] and state.stats().overall_ratio > min_ratio
    assert all_equal(
        all_gather_objects(flatten_tensors(map(gather_full_tensor, model.parameters())))
    )


def check_ddp(block, model):
    after = execute_block(
        block, model=model(create_mlp()), DistributedDataParallel=DistributedDataParallel
    )
    check_training(after.model, after.state, train_steps(after.model, range(20)), 12)


def check_fsdp(block):
    model = create_mlp()
    model.blocks = list(model[::2])
    after = execute_block(block, model=model, fully_shard=fully_shard)
    check_training(model, after.state, train_steps(model, range(20)), 4)


def check_local_steps(block):
    loop = create_loop_names(DistributedDataParallel(create_mlp()))
    after = execute_block(
        block, **loop, batches=range(40), evaluate=lambda model: model(random_tensor(1, 96))
    )
    check_training(after.model, after.state, after.losses, 50)


def check_checkpoint(block):
    model, state = create_hooked_model(create_mlp())
    losses = train_steps(model, range(10))
    before = state.stats().carried_error
    execute_block(block, model=model, state=state, dcp=dcp)
    assert state.step == 10 and state.stats().carried_error == pytest.approx(before)
    check_training(model, state, losses + train_steps(model, range(10, 20)), 12)


def check_pipeline(block):
    names = {
        "module": create_mlp(),
        "stage_count": 3,
        "micro_batches": 3,
        "Schedule1F1B": Schedule1F1B,
    }
    after = execute_block(block, **names, loss_fn=torch.nn.functional.mse_loss)
    inputs = random_tensor(3, 64, 96)
    after.schedule.step(*[inputs] * (dist.get_rank() == 0), target=inputs)
    assert after.stage.stats().compression_ratio == 8


def check_single_tensors(block):
    mean = sum(random_tensor(128, 128, seed=rank) for rank in range(3)) / 3
    after = execute_block(block, tensor=random_tensor(128, 128, seed=dist.get_rank()))
    assert compute_snr_db(mean, after.tensor) > 7 and len(after.data) <= 128 * 128 / 4


def check_broadcast(block):
    model = create_mlp()
    expected = flatten_tensors(model.parameters())
    if dist.get_rank():
        torch.nn.init.zeros_(model[0].weight)
    execute_block(block, model=model)
    assert compute_snr_db(expected, flatten_tensors(model.parameters())) > 18


def check_deepspeed_json(block):
    deepspeed, model = releases.load_release(), deepspeed_helpers.Model()
    # DeepSpeed's own Adam would take a C++ compiler most of a minute.
    adam = {"type": "Adam", "params": {"torch_adam": True}}
    base_config = {"train_micro_batch_size_per_gpu": 32, "optimizer": adam}
    parameters = [p for p in model.parameters() if p.requires_grad]
    config = base_config | json.loads(BLOCKS[block])
    engine, *_ = deepspeed.initialize(model=model, model_parameters=parameters, config=config)
    losses = [deepspeed_helpers.train_engine(engine, [0]) for _ in range(5)]
    check_training(model, engine.vcllm, losses, 8)


ON_THREE_RANKS = {
    block: (function, block, *arguments)
    for block, function, *arguments in [
        ("README python 1", check_ddp, torch.nn.Sequential),
        ("README python 2", check_local_steps),
        ("start python 1", check_ddp, DistributedDataParallel),
        ("start python 2", check_fsdp),
        ("start python 3", check_pipeline),
        ("local-steps python 1", check_local_steps),
        ("checkpoints python 1", check_checkpoint),
        ("checkpoints python 2", check_checkpoint),
        ("reference python 1", check_single_tensors),
        ("inference python 2", check_broadcast),
        ("README json 1", check_deepspeed_json),
        ("deepspeed json 1", check_deepspeed_json),
        ("deepspeed json 2", check_deepspeed_json),
    ]
}
ON_ONE_MACHINE = {
    "start bash 1": r"(2[5-9]|3\d)\.\dx",
    "modes bash 1": "Uncompressed, fp16",
    "modes bash 2": "local_steps",
}
ON_TWO_MACHINES = ["README bash 2", "machines bash 1", "machines bash 2", "machines python 1"]
INFERENCE = ["inference bash 1", "inference python 1", "inference python 3"]
# These install the package, or run this suite.
NOT_RUN = ["README bash 1", "development bash 1"]


def test_every_example_is_listed():
    listed = [*ON_THREE_RANKS, *ON_ONE_MACHINE, *ON_TWO_MACHINES, *INFERENCE, *NOT_RUN]
    assert sorted(listed) == sorted(BLOCKS)


@pytest.fixture(scope="module")
def three_ranks(tmp_path_factory):
    directory = tmp_path_factory.mktemp("manual")
    return CaseResults(
        ON_THREE_RANKS, 3, (os.chdir, directory), before_forking=releases.import_release
    )


@pytest.mark.parametrize("block", ON_THREE_RANKS)
def test_an_example_on_three_ranks(three_ranks, block):
    assert three_ranks[block] == [None] * 3


def create_user_directory(path):
    path.mkdir(exist_ok=True)
    (path / "train.py").write_text(SCRIPT)
    (path / "configs").symlink_to(ROOT / "configs")
    return path


@pytest.mark.parametrize("block", ON_ONE_MACHINE)
def test_a_command_on_one_machine(block, tmp_path):
    output = launch_command(
        "bash", "-ec", BLOCKS[block], cwd=create_user_directory(tmp_path), env=SHELL
    )
    assert re.search(ON_ONE_MACHINE[block], output), output


def connect_two_machines(directory):
    node = dist.get_rank()
    os.chdir(create_user_directory(directory / str(node)))
    os.environ.update(SHELL, NODE=str(node), GPUS="1", VCLLM_TOKEN="a secret")
    output = launch_command("bash", "-ec", BLOCKS["machines bash 1"])

    command = ["bash", "-ec", f"exec {BLOCKS['machines bash 2']}"]
    coordinator = None if node else subprocess.Popen(command)
    dist.destroy_process_group()
    del os.environ["GLOO_SOCKET_IFNAME"]
    try:
        model = create_mlp()
        names = {"checkpoint": Path("none.pt"), "total_steps": 40, "batches": itertools.count()}
        optimizer = torch.optim.SGD(model.parameters(), 1.0)

        def train_step(_):
            inputs = torch.randn(32, 96)
            optimizer.zero_grad()
            (model(inputs) - inputs.roll(1, 1).tanh()).square().mean().backward()
            optimizer.step()

        names |= {"torch": torch, "vcllm_comm": vcllm_comm, "train_step": train_step}
        exec(BLOCKS["machines python 1"], names := names | {"model": model, "optimizer": optimizer})
        return output, flatten_tensors(model.parameters()), names["state"].stats()
    finally:
        if coordinator:
            coordinator.kill()


def test_two_machines_without_a_shared_disk(network_namespace, tmp_path):
    assert BLOCKS["README bash 2"] == BLOCKS["machines bash 1"]
    results = run_ranks(connect_two_machines, 2, tmp_path, network=Network((1, 1)))
    outputs, weights, stats = zip(*results, strict=True)
    assert len({re.search(r"sum (\S+)", output)[1] for output in outputs}) == 1
    assert re.search(r"1\d\.\dx", outputs[0]), outputs[0]
    assert all_equal(weights) and not torch.equal(
        weights[0], flatten_tensors(create_mlp().parameters())
    )
    assert all(
        machine_stats.machines == 2 and machine_stats.compression_ratio > 20
        for machine_stats in stats
    )


def test_packing_and_generating(tmp_path):
    save_tiny_model(tmp_path / "my-model", context=256)
    names = {"vcllm_comm": vcllm_comm, "device": CPU}
    with chdir(tmp_path):
        for line in BLOCKS["inference bash 1"].splitlines():
            assert not cli.main(shlex.split(line)[1:])
        for block in INFERENCE[1:]:
            exec(BLOCKS[block], names)
    restored = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "restored")
    logits = (model(**names["inputs"]).logits for model in (restored, names["model"]))
    torch.testing.assert_close(*logits)
    memory = names["copy"].memory()
    assert memory == names["cache"].memory() and 0 < 3 * memory["compressed"] < memory["as_fp16"]
