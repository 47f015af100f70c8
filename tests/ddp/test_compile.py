"""`torch.compile` and `register` in every order, compared with the same job in eager mode."""

import pytest
import torch
from torch.nn.parallel import DistributedDataParallel

import vcllm_comm
from fsdp_helpers import gather_and_flatten, shard_model
from helpers import (
    CaseResults,
    all_equal,
    compute_snr_db,
    create_mlp,
    flatten_tensors,
    random_tensor,
    train_steps,
)
from local_helpers import assign_machines


def compile_model(model, backend="aot_eager"):
    return torch.compile(model, backend=backend)


def compile_layer_in_place(model):
    next(m for m in model.modules() if isinstance(m, torch.nn.Linear)).compile(backend="aot_eager")
    return model


def run_backward(model):
    model(random_tensor(32, 96)).sum().backward()
    model.zero_grad()
    return model


STAGES = {
    "compile": compile_model,
    "inductor": lambda model: compile_model(model, "inductor"),
    "compile_layer": compile_layer_in_place,
    "backward": run_backward,
    "ddp": DistributedDataParallel,
    "fsdp": shard_model,
}
SETTINGS = {"ddp": {}, "fsdp": {"weight_bits": 8}, "local": {"local_steps": 2}}
ORDERS = [
    "ddp: compile ddp register",
    "ddp: ddp compile register",
    "ddp: ddp register compile",
    "ddp: ddp compile backward register",
    "ddp: ddp register compile_loop",
    "ddp: ddp inductor register",
    "local: compile ddp register",
    "local: ddp register compile",
    "local: ddp compile backward register",
    "fsdp: compile_layer fsdp register",
    "fsdp: fsdp register compile_layer",
    "fsdp: fsdp compile register",
    "fsdp: fsdp compile backward register",
]


def train_in_order(method, stages):
    """Return the change in the weights, and then the model's output in evaluation."""
    model = create_mlp(layers=2)
    train_loop = train_steps
    for stage in stages:
        if stage == "register":
            optimizer = torch.optim.SGD(model.parameters(), 1.0)
            options = {"codec": "quant", "bits": 4, "optimizer": optimizer} | SETTINGS[method]
            state = vcllm_comm.register(model, **options)
        elif stage == "compile_loop":
            train_loop = compile_model(train_steps)
        else:
            model = STAGES[stage](model)
    train_loop(model, range(4), optimizer)
    state.synchronize()
    stats = state.stats()
    assert stats.steps == 4 and stats.overall_ratio > 3
    assert "0.weight" in stats.layers
    with torch.no_grad():
        output = model.eval()(random_tensor(32, 96))
    return gather_and_flatten(model.parameters()) - flatten_tensors(
        create_mlp(layers=2).parameters()
    ), output


def compare_with_eager(order):
    torch.compiler.reset()
    method, stages = order.split(": ")
    change, output = train_in_order(method, stages.split())
    expected_change, expected_output = train_in_order(
        method, [method.replace("local", "ddp"), "register"]
    )
    assert (
        compute_snr_db(expected_change, change) > 40
        and compute_snr_db(expected_output, output) > 60
    )
    return change


@pytest.fixture(scope="module")
def outcomes():
    return CaseResults(
        {order: (compare_with_eager, order) for order in ORDERS}, 2, (assign_machines, "ab")
    )


@pytest.mark.parametrize("order", ORDERS)
def test_setup_order_matches_eager_training(outcomes, order):
    assert all_equal(outcomes[order])
