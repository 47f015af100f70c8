"""Masked entries stay zero and non-finite entries propagate, as in an uncompressed mean."""

import math
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.nn.utils import prune

import vcllm_comm
from fsdp_helpers import create_hybrid_mesh
from helpers import (
    CaseResults,
    FixedGradientModel,
    compute_snr_db,
    create_hooked_model,
    flatten_tensors,
    gather_full_tensor,
    random_tensor,
    reduce_gradients,
    simulate_nccl,
    train_steps,
)
from local_helpers import assign_machines, save_and_reload
from support.ranks import run_ranks

SHAPE = (130, 97)
ROWS, COLUMNS = torch.arange(SHAPE[0])[:, None], torch.arange(SHAPE[1])
PATTERNS = {
    "random": random_tensor(*SHAPE) > 0,
    "2:4": (ROWS + COLUMNS) % 4 < 2,
    "triangle": ROWS >= COLUMNS,
    "blocks": ROWS // 33 == COLUMNS // 25,
    "one entry": (ROWS != 77) | (COLUMNS != 5),
    "nearly all": random_tensor(*SHAPE) > 2.3,
    "vector": random_tensor(5001) > 0,
    "stack": random_tensor(4, 40, 48) > 0,
    "kernels": random_tensor(32, 24, 3, 3) > 0,
}


def create_local_gradient(shape, step):
    return random_tensor(*shape, seed=1 + 8 * step + dist.get_rank())


def compute_uncompressed_mean(tensor):
    total = tensor.float().clone()
    dist.all_reduce(total)
    return total / dist.get_world_size()


def create_ddp_model(*shapes, dtype=torch.float32, **options):
    return create_hooked_model(
        FixedGradientModel(*shapes).to(dtype), **{"codec": "quant"} | options
    )


def create_nccl_model(*shapes, **options):
    with simulate_nccl():
        return create_ddp_model(*shapes, **options)


def create_fsdp_model(*shapes, replicas=0, **options):
    mesh = create_hybrid_mesh(replicas, dist.get_world_size() // replicas) if replicas else None
    model = fully_shard(FixedGradientModel(*shapes), mesh=mesh)
    return model, vcllm_comm.register(model, codec="quant", **options)


def assert_zeros_match(model, *local_gradients, min_snr_db=2):
    for mean, gradient in zip(
        map(gather_full_tensor, reduce_gradients(model, *local_gradients)),
        local_gradients,
        strict=True,
    ):
        expected = compute_uncompressed_mean(gradient)
        assert not mean[expected == 0].any(), gradient.shape
        assert compute_snr_db(expected, mean) > min_snr_db, gradient.shape


def check_fixed_masks(create_model):
    model, state = create_model(*(pattern.shape for pattern in PATTERNS.values()))
    sent = [0]
    for step in range(3):
        assert_zeros_match(
            model,
            *(
                create_local_gradient(pattern.shape, step) * pattern
                for pattern in PATTERNS.values()
            ),
        )
        sent.append(state.stats().bytes_sent)
    assert state.stats().compression_ratio > 5
    # Ranks that have the same mask send only its checksum, and only once.
    assert sent[3] - sent[2] == sent[2] - sent[1] > sent[1] - 3000


def check_changing_mask(create_model):
    """The mask appears, grows, moves, lasts through a zero gradient on rank 0, and ends."""
    model, _ = create_model(SHAPE, bits=5)
    scores = random_tensor(*SHAPE)
    patterns = [
        scores < 9,
        scores > -0.5,
        scores > -0.5,
        scores > -0.49,
        scores < 0.5,
        scores < 0.5,
    ]
    for step, pattern in enumerate([*patterns, scores < 9, scores > 0]):
        is_idle = step == 5 and dist.get_rank() == 0
        assert_zeros_match(
            model, create_local_gradient(SHAPE, step) * pattern * (not is_idle), min_snr_db=18
        )


def check_sparse_rows(create_model):
    """As in a pruned embedding, each step reveals different rows of the mask."""
    model, _ = create_model(SHAPE)
    for step in range(6):
        is_used = create_local_gradient((SHAPE[0], 1), step + 20) > 1
        assert_zeros_match(model, create_local_gradient(SHAPE, step) * PATTERNS["random"] * is_used)


def check_accumulation(create_model):
    """Zeros in a later backward pass must not erase an earlier pass's gradient."""
    model, _ = create_model(SHAPE)
    pattern = PATTERNS["random"]
    total = 0
    for _ in range(2):
        model.zero_grad(set_to_none=False)
        for part in (pattern & (ROWS > COLUMNS), pattern & (ROWS <= COLUMNS)):
            gradient = create_local_gradient(SHAPE, 0) * part
            model(gradient).backward()
            total += compute_uncompressed_mean(gradient) / 2
        (mean,) = (gather_full_tensor(p.grad) for p in model.parameters())
        assert not mean[~pattern].any()
    assert compute_snr_db(total, mean) > 5


def check_non_finite_entries(create_model):
    model, state = create_model(SHAPE, (5001,))
    for step in range(3):
        local_gradients = [
            create_local_gradient(SHAPE, step) * PATTERNS["triangle"],
            create_local_gradient((5001,), step),
        ]
        if step == 1:
            is_first = dist.get_rank() == 0
            local_gradients[0][100, :3] = torch.tensor(
                [math.inf, -math.inf if is_first else math.inf, 1]
            )
            local_gradients[0][7, 3], local_gradients[1][-1] = (
                (math.nan, 1) if is_first else (1, -math.inf)
            )
        for mean, gradient in zip(
            map(gather_full_tensor, reduce_gradients(model, *local_gradients)),
            local_gradients,
            strict=True,
        ):
            expected = compute_uncompressed_mean(gradient)
            mean = mean.float()
            is_finite = expected.isfinite()
            assert is_finite.all() == (step != 1) and torch.equal(mean.isfinite(), is_finite)
            torch.testing.assert_close(mean[~is_finite], expected[~is_finite], equal_nan=True)
            assert (
                compute_snr_db(expected[is_finite], mean[is_finite]) > 4
                and not mean[expected == 0].any()
            )
    assert state.step == 3 and state.stats().compression_ratio > 4


MODEL_FACTORIES = {
    "DDP": create_ddp_model,
    "H.264": partial(create_ddp_model, codec="h264"),
    "bf16": partial(create_ddp_model, dtype=torch.bfloat16),
    "as on NCCL": create_nccl_model,
    "FSDP2": create_fsdp_model,
    "HSDP": partial(create_fsdp_model, replicas=2),
}
CHECKS = (
    check_fixed_masks,
    check_changing_mask,
    check_sparse_rows,
    check_accumulation,
    check_non_finite_entries,
)


@pytest.fixture(scope="module", params=["abcd", "aabb"])
def outcomes(request):
    cases = {
        (check, name): (check, create_model)
        for check in CHECKS
        for name, create_model in MODEL_FACTORIES.items()
    }
    return CaseResults(cases, 4, (assign_machines, request.param))


@pytest.mark.parametrize("setup_name", MODEL_FACTORIES)
@pytest.mark.parametrize("check", CHECKS)
def test_entries_match_an_uncompressed_mean(outcomes, check, setup_name):
    assert len(outcomes[check, setup_name]) == 4


def create_relu_model(pruned_fraction):
    torch.manual_seed(0)
    module = nn.Sequential(
        *(submodule for _ in range(3) for submodule in (nn.Linear(96, 96), nn.ReLU()))
    )
    if pruned_fraction:
        for layer in module[::2]:
            prune.random_unstructured(layer, "weight", pruned_fraction)
    model, state = create_hooked_model(module, codec="quant")
    return model, state, torch.optim.Adam(model.parameters(), 1e-3)


def train_with_sparse_activations(pruned_fraction):
    model, state, optimizer = create_relu_model(pruned_fraction)
    layers = model.module[::2] if pruned_fraction else ()
    initial_weights = [layer.weight_orig.detach().clone() for layer in layers]
    train_steps(model, range(3), optimizer)
    saved = save_and_reload([component.state_dict() for component in (model, optimizer, state)])
    train_steps(model, range(3, 60), optimizer)
    for layer, initial_weight in zip(layers, initial_weights, strict=True):
        assert torch.equal(
            *(weight[layer.weight_mask == 0] for weight in (layer.weight_orig, initial_weight))
        )
    assert state.stats().compression_ratio > 12.5

    resumed, state, optimizer = create_relu_model(pruned_fraction)
    for component, state_dict in zip((resumed, optimizer, state), saved, strict=True):
        component.load_state_dict(state_dict)
    train_steps(resumed, range(3, 60), optimizer)
    assert torch.equal(flatten_tensors(resumed.parameters()), flatten_tensors(model.parameters()))

    if dist.get_rank() == 0:
        state.load_state_dict(saved[2])
    else:
        state._apply_report({"run": state.run_id, "step": 3})
    train_steps(resumed, range(2), optimizer)
    return flatten_tensors(resumed.parameters())


@pytest.mark.parametrize("pruned_fraction", [0, 0.5])
def test_relu_zeros_add_few_bytes_and_do_not_prevent_mask_detection(pruned_fraction):
    """A resumed run matches, and replicas stay equal if only one rank loads its masks."""
    assert torch.equal(*run_ranks(train_with_sparse_activations, 2, pruned_fraction))
