"""The peer methods match their papers, and `race.py` tunes and reports correctly."""

import json

import pytest
import torch
import torch.distributed as dist
from hypothesis import given
from hypothesis import strategies as st
from scipy.fft import dctn, idctn

from benchmarks import losses, race, sparse_peers
from helpers import compute_snr_db, random_tensor
from launching import TEXT, run_benchmark
from support.ranks import run_ranks


@given(st.sets(st.integers(0, 9999), min_size=1, max_size=3000))
def test_elias_fano_round_trip(indices):
    indices = torch.tensor(sorted(indices))
    data = sparse_peers.encode_indices(indices, 10_000)
    assert torch.equal(sparse_peers.decode_indices(data, len(indices), 10_000), indices)


def keep_top_k(matrix, count):
    return matrix * (matrix.abs() >= matrix.abs().flatten().topk(count).values[-1])


def create_gradient(step, rank):
    return random_tensor(64, 64, seed=10 * step + rank)


def compare_with_reference():
    """Return the SNR of SparseLoCo and DeMo on one chunk, against dense reference formulas."""
    weights = [torch.zeros(64, 64, requires_grad=True) for _ in range(2)]
    inner = torch.optim.SGD(weights[:1], 1)
    demo = sparse_peers.DeMo(weights[1:], 0.1, 32, 0.9)
    sparse_peers.SparseLoCo(inner, 1, 128, outer_lr=0.8, beta=0.9, over_senders=False)
    residuals, momenta = torch.zeros(2, 2, 64, 64)
    expected = torch.zeros(2, 64, 64)
    for step in range(3):
        for weight, optimizer in zip(weights, (inner, demo), strict=True):
            weight.grad = create_gradient(step, dist.get_rank())
            optimizer.step()
        sent = torch.zeros(2, 64, 64)
        for rank in range(2):
            sparse = keep_top_k(residuals[rank].mul_(0.9).add_(create_gradient(step, rank)), 128)
            values = sparse[sparse != 0]
            edges = values.mean() + 1.5 * values.std(correction=0) * torch.tensor([-1, 0, 1])
            bins = torch.bucketize(values, edges)
            sparse[sparse != 0] = torch.stack([values[bins == i].mean() for i in bins])
            residuals[rank] -= sparse
            expected[0] -= 0.8 * sparse / 2
            momenta[rank].mul_(0.9).add_(0.1 * create_gradient(step, rank))
            spectrum = torch.from_numpy(dctn(momenta[rank].numpy(), norm="ortho"))
            sent[rank] = keep_top_k(spectrum, 32).bfloat16()
            momenta[rank] -= torch.from_numpy(idctn(sent[rank].numpy(), norm="ortho"))
        mean = sent.sum(0) / (sent != 0).sum(0).clamp(min=1)
        expected[1] -= 0.1 * torch.from_numpy(idctn(mean.numpy(), norm="ortho")).sign()
    return [compute_snr_db(*pair) for pair in zip(expected, weights, strict=True)]


def test_sparseloco_and_demo_match_reference_formulas():
    sparseloco, demo = run_ranks(compare_with_reference, 2)[0]
    assert sparseloco > 80 and demo > 25


WIRE_BITS = {
    "local-0.5": 0.25,
    "diloco": 3.2,
    "isoloco": 1.6,
    "sparseloco": 0.065,
    "demo-8": 0.07,
}


def train_methods(methods, text):
    rows = {}
    for method in methods:
        grids = race.GRIDS["diloco" if method == "isoloco" else method]
        rates = {"lr": 0.002} | {name: initial for name, (_, initial) in grids.items()}
        run = losses.Run("small", method, 0, 2, 20, rates)
        rows[method] = losses.train_on_rank(run, text[:20_000])
    return rows


@pytest.mark.parametrize(
    "methods",
    [
        pytest.param(["local-0.5", "sparseloco", "demo-8"], id="built-in"),
        pytest.param(["diloco", "isoloco"], id="torchft", marks=pytest.mark.floor_only),
    ],
)
def test_methods_train_with_expected_wire_bits(network_namespace, methods):
    rows = run_ranks(train_methods, 2, methods, TEXT.read_bytes(), isolated=True)[0]
    for method, row in rows.items():
        assert row["wire_bits"] == pytest.approx(WIRE_BITS[method], rel=0.2), method
        assert row["identical"] and row["loss"] < 5.2, method


def test_the_race_tunes_resumes_and_reports(tmp_path, network_namespace):
    text = tmp_path / "text"
    text.write_bytes(TEXT.read_bytes()[:3000])
    command = ["race", "--out", tmp_path, "--text", text, "--workloads", "small", "--steps", "10"]
    command += ["--methods", "exact", "--seeds", "2"]
    run_benchmark(*command)
    rows = json.loads((tmp_path / "race.json").read_text())["runs"]
    *trials, second_seed = rows
    best_loss = next(row["loss"] for row in trials if row["rates"] == second_seed["rates"])
    assert len(trials) >= 3 and best_loss < 1.002 * min(row["loss"] for row in trials)
    assert f"lr={second_seed['rates']['lr']:g}" in run_benchmark(*command)
    assert json.loads((tmp_path / "race.json").read_text())["runs"] == rows
    assert (tmp_path / "race.png").read_bytes().startswith(b"\x89PNG")


def test_the_report_uses_each_methods_best_hyperparameters():
    common = {"part": "losses", "workload": "small", "ranks": 2, "steps": 100, "seed": 0}
    common |= {"wire_bits": 1, "identical": True}
    rows = [
        common | {"method": method, "rates": {"lr": lr}, "loss": loss}
        for method, lr, loss in [
            ("exact", 1, 9),
            ("exact", 2, 2),
            ("exact", 3, 1.9999),
            ("diloco", 1, 3),
            ("diloco", 2, float("nan")),
        ]
    ]
    selected = race.select_tuned_rows(rows)
    assert selected == [rows[1], rows[3]]
    (table,) = losses.tabulate_losses(selected)[0].values()
    assert "| DiLoCo (lr=1) | 1.000 | 1.0x | 3.0000 | +50.00% |" in table
