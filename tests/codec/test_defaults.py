"""The default behaviour of `compress`, `decompress` and `pack`."""

import pytest
import safetensors.torch
import torch

import vcllm_comm
from helpers import compute_real_gradients, random_tensor
from support.ranks import run_ranks
from vcllm_comm import cli


class RoundTripDataset(torch.utils.data.Dataset):
    def __len__(self):
        return 30

    def __getitem__(self, index):
        sent = random_tensor(512, 512, seed=index)
        return (vcllm_comm.decompress(vcllm_comm.compress(sent, codec="h264")) - sent).std()


def compress_in_workers():
    parent_error = RoundTripDataset()[0]
    errors = [*torch.utils.data.DataLoader(RoundTripDataset(), None, num_workers=3)]
    return [parent_error, *errors, RoundTripDataset()[0]]


def test_forked_workers_compress_after_their_parent_has():
    assert max(run_ranks(compress_in_workers, 1)[0]) < 0.4


def test_large_allocation_requires_max_values():
    data = vcllm_comm.compress(torch.zeros(1, dtype=torch.half).expand(2**26 + 1))
    with pytest.raises(vcllm_comm.PacketError, match="raise max_values"):
        vcllm_comm.decompress(data)
    assert len(data) < 100 and not vcllm_comm.decompress(data, max_values=2**27).any()


def test_auto_noise_is_relative_for_weights_and_even_for_gradients():
    def detect_noise_mode(tensor):
        auto = vcllm_comm.compress(tensor, codec="quant")
        return (
            "even"
            if auto == vcllm_comm.compress(tensor, codec="quant", noise="even")
            else "relative"
        )

    assert (
        detect_noise_mode(random_tensor(200, 300) * random_tensor(200, 1, seed=1).exp())
        == "relative"
    )
    assert {
        *map(detect_noise_mode, [random_tensor(200, 300), *compute_real_gradients().values()])
    } == {"even"}


def test_masks_and_tables_are_packed_without_loss(tmp_path):
    angles = torch.arange(512.0)[:, None] * 10000 ** -torch.linspace(0, 1, 32)
    tables = {
        "causal": torch.ones(1, 1, 128, 128).tril(),
        "additive": torch.full((128, 128), -torch.inf).triu(1) + random_tensor(128, 128),
        "random": (random_tensor(96, 96) > 0).bfloat16(),
        "rotary": angles.cos(),
        "rotary by column": angles.sin().T.contiguous(),
        "distances": (torch.arange(300.0)[:, None] - torch.arange(300)).abs(),
        "pruned": random_tensor(96, 96) * (random_tensor(96, 96, seed=1) > 0),
    }
    padded = random_tensor(256, 256).bfloat16()
    padded[:100] = 0
    weights = {
        "weight": random_tensor(256, 256),
        "padded": padded,
        "kernels": random_tensor(64, 64, 3, 3),
    }
    safetensors.torch.save_file(tables | weights, tmp_path / "a")
    for command, *paths in (("pack", "a", "b"), ("unpack", "b", "c")):
        assert cli.main([command, *(str(tmp_path / name) for name in paths), "--quiet"]) == 0
    unpacked = safetensors.torch.load_file(tmp_path / "c")
    lossless_names = {
        name for name, tensor in (tables | weights).items() if torch.equal(unpacked[name], tensor)
    }
    assert lossless_names == {*tables}
    assert (tmp_path / "b").stat().st_size < (tmp_path / "a").stat().st_size / 3
