"""Every integration works with a coordinator, and gives each machine different data."""

import os
import runpy
import sys
import time

import pytest
import torch
import torch.distributed as dist
from torch import nn

import vcllm_comm
from helpers import flatten_tensors, random_tensor
from launching import find_free_port
from support import releases
from support.elastic import Cluster
from vcllm_comm.network.validation import compute_checksums

WIDTH, STEP_COUNT = 96, 60


class Model(nn.Module):
    def __init__(self, seed):
        super().__init__()
        torch.manual_seed(seed)
        self.layer = nn.Linear(WIDTH, WIDTH)
        self.input_samples = []
        torch.manual_seed(0)

    def forward(self, inputs):
        # With steps far shorter than the host's scheduling delays, one machine would miss syncs.
        time.sleep(0.02)
        self.input_samples.append(inputs[0, 0].item())
        return {"loss": (self.layer(inputs) - inputs.roll(1, 1)).square().mean()}


def create_dataset():
    return [{"inputs": row} for row in random_tensor(4096, WIDTH)]


def initialize_process_group(rank, world_size, port):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(world_size))
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
    dist.init_process_group("gloo")


def report_results(report, model, state, **extra_fields):
    loss = Model.forward(model, random_tensor(64, WIDTH, seed=5))["loss"].item()
    sums = compute_checksums([flatten_tensors(model.parameters())])
    ratio = state.stats().compression_ratio
    report(
        sums=sums,
        loss=loss,
        input_samples=model.input_samples[2:8],
        ratio=ratio,
        step=state.step,
        **extra_fields,
    )
    state.close()


def train_with_custom_loop(report, address, directory, seed, group_arguments=None):
    model = wrapped = Model(seed)
    if group_arguments:
        initialize_process_group(*group_arguments)
        wrapped = nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.Adam(model.parameters(), 0.04)
    state = vcllm_comm.register(wrapped, optimizer=optimizer, local_steps=5, coordinator=address)
    torch.manual_seed(state.seed + dist.get_rank())
    while state.step < STEP_COUNT:
        optimizer.zero_grad()
        wrapped(torch.randn(32, WIDTH))["loss"].backward()
        optimizer.step()
        if state.step % 20 == 0:
            with state.shared_weights():
                state.state_dict()
    state.synchronize()
    report_results(report, model, state)


def train_with_hf_trainer(report, address, directory, seed):
    import transformers

    from vcllm_comm.hf import CompressionCallback

    model = Model(seed)
    callback = CompressionCallback(local_steps=5, coordinator=address)
    arguments = transformers.TrainingArguments(
        directory / f"out{seed}", max_steps=STEP_COUNT, per_device_train_batch_size=32,
        use_cpu=True, learning_rate=0.08, save_steps=25, disable_tqdm=True,
    )  # fmt: skip
    transformers.Trainer(
        model, arguments, train_dataset=create_dataset(), callbacks=[callback]
    ).train()
    assert [*(directory / f"out{seed}").glob("checkpoint-*/vcllm_rank0.pt")]
    report_results(report, model, callback.state)


def train_with_lightning(report, address, directory, seed):
    import lightning

    from vcllm_comm.lightning import CompressionCallback

    class Module(lightning.LightningModule):
        def training_step(self, batch):
            return self.model(**batch)["loss"]

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters(), 0.04)

    module = Module()
    callback = CompressionCallback(local_steps=5, coordinator=address)
    module.model = Model(seed)
    trainer = lightning.Trainer(
        accelerator="cpu", max_steps=STEP_COUNT, callbacks=[callback], logger=False,
        default_root_dir=directory / f"out{seed}", enable_progress_bar=False,
    )  # fmt: skip
    trainer.fit(module, torch.utils.data.DataLoader(create_dataset(), 32, shuffle=True))
    report_results(report, module.model, callback.state)


def train_with_deepspeed(report, address, directory, seed):
    initialize_process_group(0, 1, find_free_port())
    deepspeed = releases.load_release()
    vcllm_comm.deepspeed.enable()
    config = {"train_batch_size": 32, "vcllm": {"local_steps": 5, "coordinator": address}}
    config["scheduler"] = {
        "type": "WarmupLR",
        "params": {"warmup_max_lr": 0.04, "warmup_num_steps": 5},
    }
    model = Model(seed)
    optimizer = torch.optim.Adam(model.parameters())
    engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
    torch.manual_seed(engine.vcllm.seed)
    while engine.vcllm.step < STEP_COUNT:
        engine.backward(engine(torch.randn(32, WIDTH))["loss"])
        engine.step()
    engine.vcllm.synchronize()
    report_results(report, model, engine.vcllm)


UNMODIFIED_SCRIPT = f"""
import torch, vcllm_comm, builtins
from test_elastic_frameworks import Model, create_dataset

model = builtins.model = Model(torch.seed() % 100)
optimizer = builtins.optimizer = torch.optim.Adam(model.parameters(), 0.04)
loader = torch.utils.data.DataLoader(create_dataset(), 32, shuffle=True)
for _, batch in zip(range({STEP_COUNT}), loader):
    optimizer.zero_grad()
    model(**batch)["loss"].backward()
    optimizer.step()
"""


def train_with_launcher(report, address, directory, seed):
    import builtins

    script = directory / f"train{seed}.py"
    script.write_text(UNMODIFIED_SCRIPT)
    sys.argv = ["run", "--local-steps", "5", "--coordinator", address, str(script)]
    runpy.run_module("vcllm_comm.run", run_name="__main__")
    report_results(report, builtins.model, vcllm_comm.methods.base.get_state(builtins.model))


def check_results(machines):
    for machine in machines:
        assert machine.wait_for_exit() == 0, machine.log
    final_rows = [machine.rows[-1] for machine in machines]
    assert all(
        row["sums"] == final_rows[0]["sums"] and row["step"] >= STEP_COUNT for row in final_rows
    )
    assert final_rows[0]["loss"] < 0.7 and final_rows[0]["ratio"] > 3
    assert len({tuple(row["input_samples"]) for row in final_rows}) == len(final_rows)


@pytest.mark.parametrize(
    "train_function",
    [train_with_hf_trainer, train_with_lightning, train_with_deepspeed, train_with_launcher],
)
def test_two_machines_end_equal(tmp_path, train_function):
    with Cluster(tmp_path) as cluster:
        check_results([cluster.start_process(train_function, tmp_path, seed) for seed in range(2)])


def test_a_machine_of_two_ranks_trains_with_a_plain_process(tmp_path):
    with Cluster(tmp_path) as cluster:
        port = find_free_port()
        group_arguments = [None, (0, 2, port), (1, 2, port)]
        check_results(
            [
                cluster.start_process(train_with_custom_loop, tmp_path, i, arguments)
                for i, arguments in enumerate(group_arguments)
            ]
        )
