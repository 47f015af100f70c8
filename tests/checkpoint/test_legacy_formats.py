"""Every format that a release wrote still loads without loss. Never regenerate a fixture."""

import json
import pickle
import re
import shutil

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.nn.utils import prune

import deepspeed_helpers
import vcllm_comm
from fsdp_helpers import create_hybrid_mesh, shard_model
from helpers import (
    FIXTURES,
    ROOT,
    CaseResults,
    all_equal,
    compute_batch_loss,
    create_hooked_model,
    create_mlp,
    flatten_tensors,
    get_residuals,
    get_saved_state,
    random_tensor,
    train_steps,
)
from local_helpers import Job, assign_machines
from support import releases
from vcllm_comm.checkpoint.files import Checkpoint
from vcllm_comm.trainers.integration import TrainerIntegration


def load_fixture(name, rank=None):
    return torch.load(FIXTURES / f"{name}/rank{dist.get_rank() if rank is None else rank}.pt")


def load_both_ways(state, saved, directory):
    """Load as a dict, and then through a distributed checkpoint."""
    yield state.load_state_dict(saved)
    dcp.save({"vcllm": saved}, checkpoint_id=directory)
    yield dcp.load({"vcllm": state}, checkpoint_id=directory)


def load_hook_state(directory, version):
    """The first two formats name no codec, and `auto` took H.264 when they were written."""
    saved, (model, state) = (
        load_fixture(f"state-v{version}"),
        create_hooked_model(create_mlp(layers=2)),
    )
    part = saved[f"rank{dist.get_rank()}"]
    residuals = get_stored_residuals(part, version)
    for _ in load_both_ways(state, saved, directory):
        actual = get_residuals(state)
        assert residuals and all(
            residual.any() and torch.equal(actual[name], residual)
            for name, residual in residuals.items()
        )
        assert state.step == 3 and get_saved_state(state).details["rate_biases"][""]
        train_steps(model, [3])
        assert state.stats().engine == f"software {'quant' if version >= 3 else 'h264'}"
    return flatten_tensors(model.parameters())


def get_stored_residuals(part, version):
    if version == 4:
        return {key.split("/")[1].rstrip("@"): tensor for key, tensor in part["tensors"].items()}
    return part["carried_error"] | (part["rate_bias"][1] if version > 1 else {})


def start_local_job():
    return Job.start(nn.Sequential(*create_mlp(64, 1), nn.BatchNorm1d(64)), width=64, local_steps=2)


def load_local_state(directory, version):
    saved, job = load_fixture(f"local-state-v{version}"), start_local_job()
    part = saved[f"rank{dist.get_rank()}"]
    for _ in load_both_ways(job.state, saved, directory):
        saved_again = get_saved_state(job.state)
        if version == 4:
            actual = {block.key: block.values for block in saved_again.blocks}
            torch.testing.assert_close(
                {key: actual[key] for key in part["tensors"]}, part["tensors"], rtol=0, atol=0
            )
        else:
            by_type = {"momentum": part[4][0], "global_weights": part[5][0], "weights": part[6][0]}
            by_type |= {
                "buffers": part[7].values(),
                "owed": part[8][0].values(),
                "correction": part[9][1],
            }
            for tensor_type, tensors in by_type.items():
                actual = [
                    block.values for block in saved_again.blocks if block.tensor_type == tensor_type
                ]
                assert all(torch.equal(*pair) for pair in zip(actual, tensors, strict=True)), (
                    tensor_type
                )
            assert [saved_again.details[key] for key in ("syncs", "steps", "rate_biases")] == [
                *part[1:4]
            ]
        job.train(range(5, 8))
    # The last machine's file alone serves too.
    job.state.load_state_dict(load_fixture(f"local-state-v{version}", 2))
    job.train(range(5, 8))
    return job.finish()


def load_trainer_files(_):
    model = DistributedDataParallel(create_mlp(64, 1))
    integration = TrainerIntegration(model, {"codec": "quant"}, [], [], None)
    integration.load(Checkpoint(str(FIXTURES / "trainer-v1"), 3))
    part = torch.load(FIXTURES / f"trainer-v1/vcllm_rank{dist.get_rank()}.pt")[
        f"rank{dist.get_rank()}"
    ]
    assert torch.equal(
        get_residuals(integration.state)["0.weight"], part["carried_error"]["0.weight"]
    )
    return torch.tensor(integration.state.step)


def load_trainer_local_files(_):
    model, directory = DistributedDataParallel(create_mlp(64, 1)), FIXTURES / "trainer-local-v1"
    optimizer = torch.optim.SGD(model.parameters(), 1.0, momentum=0.5)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    options = {"local_steps": 4, "codec": "quant"}
    TrainerIntegration(model, options, [optimizer], [scheduler], None).load(
        Checkpoint(directory.as_uri(), 5)
    )
    momenta = [moments["momentum_buffer"] for moments in optimizer.state.values()]
    actual = flatten_tensors([*model.parameters(), *momenta, torch.tensor(scheduler.get_last_lr())])
    assert torch.equal(actual, torch.load(directory / f"expected{dist.get_rank()}.pt"))
    return torch.tensor(scheduler.get_last_lr())


def load_deepspeed_local_files(directory):
    releases.load_release()
    assign_machines("aab")
    adam = {"type": "AdamW", "params": {"lr": 1e-2, "torch_adam": True}}
    config = {
        "train_micro_batch_size_per_gpu": 32,
        "optimizer": adam,
        "vcllm": {"local_steps": 4, "codec": "quant"},
    }
    model, fixture = create_mlp(48, 2), FIXTURES / "deepspeed-local-v1"
    engine, *_ = vcllm_comm.deepspeed.initialize(
        model=model, model_parameters=model.parameters(), config=config
    )
    engine.global_steps = 5
    engine.save_checkpoint(directory, "a")
    (directory / f"a/vcllm_rank{dist.get_rank()}.pt").unlink()
    if dist.get_rank() == 0:
        shutil.copytree(fixture, directory / "a", dirs_exist_ok=True)
    dist.barrier()
    engine.load_checkpoint(directory)
    actual = flatten_tensors(
        [*model.parameters(), *(moments["exp_avg"] for moments in engine.optimizer.state.values())]
    )
    expected = torch.load(fixture / f"expected{dist.get_rank()}.pt")
    torch.testing.assert_close(actual.double().cumsum(0)[::97], expected, rtol=1e-12, atol=1e-12)
    engine.backward(compute_batch_loss(engine, 5, 48))
    engine.step()
    engine.vcllm.synchronize()
    return flatten_tensors(model.parameters())


def get_rank_part(saved):
    (part,) = (value for key, value in saved.items() if key.startswith("rank"))
    return part


def assert_state_equals_fixture(state, saved):
    """Saving a loaded state must reproduce every stored key and value."""
    actual, expected = get_rank_part(state.state_dict()), get_rank_part(saved)
    assert actual.keys() == expected.keys()
    assert json.loads(actual["header"]) == json.loads(expected["header"]) | {"trainer_step": None}
    torch.testing.assert_close(actual["tensors"], expected["tensors"], rtol=0, atol=0)


def load_masks(_):
    module, mask = create_mlp(layers=1), random_tensor(96, 96, seed=5) > 0
    mask[7] = False
    prune.custom_from_mask(module[0], "weight", mask)
    model, state = create_hooked_model(module, codec="quant", state_dtype="int4")
    saved = load_fixture("state-masks-v4")
    state.load_state_dict(saved)
    assert_state_equals_fixture(state, saved)
    train_steps(model, [4])
    assert not module[0].weight_orig.grad[~mask].any()
    return flatten_tensors(model.parameters())


def load_lagging_weights(directory):
    releases.load_release()
    model, fixture = create_mlp(layers=1), FIXTURES / "deepspeed-lagging-v4"
    block = {"weight_bits": 3, "codec": "quant"}
    engine = deepspeed_helpers.build_engine(deepspeed_helpers.create_zero_config(2), block, model)
    engine.global_steps = 3
    engine.save_checkpoint(directory, "a")
    path = shutil.copy(fixture / f"vcllm_rank{dist.get_rank()}.pt", directory / "a")
    engine.load_checkpoint(directory)
    assert torch.equal(flatten_tensors(model.parameters()), torch.load(fixture / "expected.pt"))
    assert_state_equals_fixture(engine.vcllm, torch.load(path))
    return flatten_tensors(model.parameters())


def load_pickled_ddp_model(_):
    model = torch.load(FIXTURES / "pickled-v4/ddp-hook.pt", weights_only=False)
    compute_batch_loss(model, 0, 8).backward()
    return flatten_tensors(parameter.grad for parameter in model.parameters())


def load_hsdp_state(_):
    assign_machines("aabb")
    state = vcllm_comm.register(
        shard_model(create_mlp(96, 1), mesh=create_hybrid_mesh(2, 2)), codec="quant"
    )
    state.load_state_dict(load_fixture("hsdp-v4"))
    assert_state_equals_fixture(state, load_fixture("hsdp-v4"))
    return torch.tensor(state.step)


def load_uneven_machines(_):
    """The optimizer has a tuple, a scheduler, and an object that is not saved."""
    assign_machines("aabc")
    model, fixture = DistributedDataParallel(create_mlp(96, 1)), FIXTURES / "trainer-local-v4"
    optimizer = torch.optim.Adam([{"params": model.parameters(), "tag": range(3)}], 1e-2)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    options = {"local_steps": 2, "codec": "quant"}
    integration = TrainerIntegration(model, options, [optimizer], [scheduler], None)
    integration.load(Checkpoint(str(fixture), 5))
    saved = torch.load(fixture / f"vcllm_rank{dist.get_rank()}.pt")
    assert_state_equals_fixture(integration.state, saved)
    assert optimizer.param_groups[0]["tag"] == range(3) and scheduler.last_epoch == 5
    return torch.tensor(integration.state.step)


CASES = {
    4: {"HSDP state": (load_hsdp_state,), "uneven machines": (load_uneven_machines,)},
    2: {
        "masks": (load_masks,),
        "lagging weights": (load_lagging_weights,),
        "pickled DDP model": (load_pickled_ddp_model,),
        **{f"hook state {version}": (load_hook_state, version) for version in (1, 2, 3, 4)},
        "trainers' files": (load_trainer_files,),
        "trainers' local files": (load_trainer_local_files,),
    },
    3: {
        **{f"local state {version}": (load_local_state, version) for version in (1, 2, 4)},
        "DeepSpeed's local files": (load_deepspeed_local_files,),
    },
}


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    directory, results = tmp_path_factory.mktemp("formats"), {}
    for world_size, cases_by_name in CASES.items():
        cases = {
            name: (case, directory / name, *rest) for name, (case, *rest) in cases_by_name.items()
        }
        results |= dict.fromkeys(
            cases, CaseResults(cases, world_size, (assign_machines, "abcd"), timeout_seconds=30)
        )
    return results


@pytest.mark.parametrize("case", [name for named in CASES.values() for name in named])
def test_fixture_loads_without_loss(outcomes, case):
    assert all_equal(outcomes[case][case])


@pytest.mark.parametrize(
    "name", ["pickled-model-local", "pickled-v4/sync-batch-norm", "pickled-v4/zero-weight-bits"]
)
def test_pickled_model_loads_and_can_be_pickled_again(name):
    assert b"vcllm_comm." in (FIXTURES / f"{name}.pt").read_bytes()
    model = torch.load(FIXTURES / f"{name}.pt", weights_only=False).eval()
    model.load_state_dict(model.state_dict())
    outputs = model(torch.ones(2, 8))
    assert outputs.isfinite().all()
    assert torch.equal(pickle.loads(pickle.dumps(model))(torch.ones(2, 8)), outputs)


def test_pickled_config_loads():
    config = torch.load(FIXTURES / "pickled-v4/config.pt", weights_only=False)
    assert config == vcllm_comm.Config(codec="quant")


def test_every_documented_key_of_the_state_has_a_fixture():
    text = (ROOT / "docs/formats.md").read_text()
    section = text[text.index("## Training state, version 4") : text.index("## Rank files")]
    first_cells = (row.split("|")[1] for row in section.splitlines() if row.startswith("|"))
    documented_keys = set(re.findall(r"`(\w+)`", " ".join(first_cells)))
    stored_keys = set()
    for path in FIXTURES.glob("*-v4/*rank*.pt"):
        part = get_rank_part(torch.load(path))
        stored_keys |= json.loads(part["header"]).keys()
        stored_keys |= {key.partition("/")[0] for key in part["tensors"]}
    assert documented_keys == stored_keys
