import copy
import json
import warnings

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.nn.utils import prune

from helpers import (
    create_hooked_model,
    create_mlp,
    flatten_tensors,
    get_residuals,
    parametrize_codec,
    train_steps,
)
from support.ranks import run_ranks
from vcllm_comm import StateError


def train_and_save(codec, directory, steps):
    model, state = create_hooked_model(
        create_mlp(), {"bucket_cap_mb": 0.03}, start_step=2, codec=codec
    )
    path = directory / f"rank{dist.get_rank()}.pt"
    if steps.start:
        weights, saved = torch.load(path, weights_only=True)
        model.load_state_dict(weights)
        state.load_state_dict(saved)
    train_steps(model, steps)
    assert state.stats().compression_ratio > 2
    torch.save([model.state_dict(), state.state_dict()], path)
    return flatten_tensors(model.parameters())


@parametrize_codec
def test_resume_in_new_processes_is_bit_exact(tmp_path, codec):
    uninterrupted = run_ranks(train_and_save, 2, codec, tmp_path, range(12))
    run_ranks(train_and_save, 2, codec, tmp_path, range(7))
    resumed = run_ranks(train_and_save, 2, codec, tmp_path, range(7, 12))
    assert torch.equal(flatten_tensors(resumed), flatten_tensors(uninterrupted))


def assert_same(actual, expected):
    if isinstance(expected, dict):
        assert actual.keys() == expected.keys()
        for key, value in expected.items():
            assert_same(actual[key], value)
    elif isinstance(expected, tuple):
        assert_same(dict(enumerate(actual)), dict(enumerate(expected)))
    else:
        assert torch.equal(actual, expected) if torch.is_tensor(expected) else actual == expected


def round_trip_through_dcp(directory):
    model, state = create_hooked_model(create_mlp())
    train_steps(model, range(2))
    dcp.save({"vcllm": state}, checkpoint_id=directory)
    _, fresh = create_hooked_model(create_mlp())
    dcp.load({"vcllm": fresh}, checkpoint_id=directory)
    assert_same(fresh.state_dict(), state.state_dict())
    return fresh.stats().carried_error


def test_dcp_restores_each_ranks_residual(tmp_path):
    first, second = run_ranks(round_trip_through_dcp, 2, tmp_path)
    assert 0 < first != second > 0


def resume_with_other_frozen_layers(directory):
    def create_model(frozen):
        module = create_mlp()
        module[frozen].requires_grad_(False)
        return create_hooked_model(module)

    model, state = create_model(frozen=0)
    train_steps(model, range(2))
    saved, before = state.state_dict(), get_residuals(state)
    model, state = create_model(frozen=2)
    state.load_state_dict(saved)
    after = get_residuals(state)
    assert after.keys() == {"0.weight", "0.bias", "4.weight", "4.bias"}
    assert all(after[name].any() == (name in before) for name in after)
    assert all(torch.equal(after[name], before[name]) for name in ("4.weight", "4.bias"))
    train_steps(model, [2])
    assert state.step == 3 and state.stats().compression_ratio > 12

    dcp.save({"vcllm": state}, checkpoint_id=directory)
    _, fresh = create_model(frozen=4)
    dcp.load({"vcllm": fresh}, checkpoint_id=directory)
    assert torch.equal(get_residuals(fresh)["0.weight"], get_residuals(state)["0.weight"])


def test_resume_with_other_frozen_layers_keeps_residuals(tmp_path):
    run_ranks(resume_with_other_frozen_layers, 2, tmp_path)


def roll_back_a_masked_model():
    module = create_mlp()
    prune.random_unstructured(module[0], "weight", 0.5)
    model, state = create_hooked_model(module, codec="quant")
    train_steps(model, range(3))
    weights, saved = copy.deepcopy(model.state_dict()), state.state_dict()
    train_steps(model, range(3, 6))
    expected = flatten_tensors(model.parameters())
    model.load_state_dict(weights)
    state.load_state_dict(saved)
    train_steps(model, range(3, 6))
    assert torch.equal(flatten_tensors(model.parameters()), expected)
    assert "mask_zeros/0.weight_orig@" in saved[f"rank{dist.get_rank()}"]["tensors"]
    assert state.stats().compression_ratio > 8


def test_state_with_a_mask_loads_into_the_run_that_found_it():
    run_ranks(roll_back_a_masked_model, 2)


def load_wrong_state():
    rank, (model, state), (other_model, other) = (
        dist.get_rank(),
        *(create_hooked_model(create_mlp(layers=2)) for _ in "ab"),
    )
    train_steps(other_model, [0])
    train_steps(model, [0])
    before, key = state.state_dict(), f"rank{rank}"
    damaged, header = copy.deepcopy(before), json.loads(before[key]["header"])
    damaged[key]["tensors"]["carried_error/0.weight@"][0, 0] = float("nan")

    def replace_header(**changes):
        return before | {key: before[key] | {"header": json.dumps(header | changes)}}

    for saved, message in [
        (
            create_hooked_model(create_mlp(layers=3))[1].state_dict(),
            r"another model: 4.\w+ is \[96",
        ),
        (
            create_hooked_model(create_mlp(layers=1))[1].state_dict(),
            r"another model: 2.\w+ is absent",
        ),
        (model.state_dict(), "not vcllm-comm's state"),
        (before | {"format": 5}, "Upgrade"),
        (damaged, "0.weight is damaged"),
        (replace_header(step="x"), "step is damaged"),
        (replace_header(step=-1), "step is damaged"),
        (replace_header(details=header["details"] | {"rate_biases": {"": {"a": None}}}), "damaged"),
        ([before, other.state_dict()], "different steps or runs"),
    ]:
        with pytest.raises(StateError, match=message):
            state.load_state_dict(saved)
    assert_same(state.state_dict(), before)
    with pytest.warns(UserWarning, match=r"no error feedback for \['0.bias', '0.weight'\]"):
        create_hooked_model(create_mlp(layers=2), exclude=["0.*"])[1].load_state_dict(before)

    # Loading does not communicate, so two runs' states are refused by the next step.
    for model, state in (create_hooked_model(create_mlp(layers=2)), (other_model, other)):
        state.load_state_dict(other.state_dict() if rank else before)
        weights = flatten_tensors(model.parameters())
        with pytest.raises(
            (StateError, RuntimeError), match=r"different steps or runs|same checkpoint"
        ):
            train_steps(model, [1])
        assert torch.equal(flatten_tensors(model.parameters()), weights)


def test_wrong_state_is_refused_and_changes_nothing():
    run_ranks(load_wrong_state, 2)


def save_both_ways(directory):
    model, state = create_hooked_model(create_mlp())
    train_steps(model, range(2))
    dcp.save({"vcllm": state}, checkpoint_id=directory)
    return state.state_dict(), flatten_tensors(get_residuals(state).values())


def load_on_other_ranks(directory, last_ranks):
    model, state = create_hooked_model(create_mlp(), start_step=1)
    dcp.load({"vcllm": state}, checkpoint_id=directory)
    from_dcp = flatten_tensors(get_residuals(state).values())
    with warnings.catch_warnings(action="ignore"):
        state.load_state_dict(last_ranks)
    from_one_file = flatten_tensors(get_residuals(state).values())
    train_steps(model, [2])
    assert state.step == 3 and state.stats().compressed_steps == 1
    return from_dcp, from_one_file


def test_resharding_preserves_the_sum_of_residuals(tmp_path):
    states, residuals = zip(*run_ranks(save_both_ways, 3, tmp_path), strict=True)
    for world_size in (2, 4):
        results = run_ranks(load_on_other_ranks, world_size, tmp_path, states[-1])
        from_dcp, from_one_file = zip(*results, strict=True)
        torch.testing.assert_close(sum(from_dcp), sum(residuals), rtol=1e-5, atol=1e-10)
        assert torch.equal(sum(from_one_file), residuals[-1]) and residuals[-1].any()
