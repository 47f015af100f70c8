"""`pack` allocates bits to the rows, columns and matrices that a model is sensitive to."""

import zipfile
from unittest import mock

import huggingface_hub
import numpy as np
import pytest
import torch
import transformers

import vcllm_comm
from helpers import CPU, parametrize_codec, random_tensor
from vcllm_comm import cli
from vcllm_comm.codec.tensor import open_encoder
from vcllm_comm.weights import bit_allocation
from vcllm_comm.weights.bit_allocation import Sensitivity


def encode_and_decode(weight, sensitivity, bits=4.0, codec="quant"):
    level_codec = open_encoder(vcllm_comm.Config(codec=codec), CPU).codec
    data = bit_allocation.encode_matrix(level_codec, weight, sensitivity, np.array([bits]))
    assert 8 * len(data) <= bits * weight.numel() + 200
    return vcllm_comm.decompress(data)


@parametrize_codec
@pytest.mark.parametrize("zero_row_count", [0, 20, 200])
def test_noise_scales_with_sensitivity_and_zeros_are_preserved(codec, zero_row_count):
    weight = random_tensor(256, 256)
    rows, columns = torch.ones(256), torch.ones(256)
    weight[:zero_row_count], weight[:, 3] = 0, 0
    rows[-16:], columns[-32:] = 16, 1 / 16
    result = encode_and_decode(weight, Sensitivity(rows, columns), codec=codec)
    errors = result - weight
    baseline_std = errors[zero_row_count:-16, 4:-32].std()
    assert errors[-16:, 4:-32].std() / baseline_std == pytest.approx(1 / 4, rel=0.3)
    assert errors[zero_row_count:-16, -32:].std() / baseline_std == pytest.approx(4, rel=0.3)
    assert baseline_std < 0.15 and not result[:zero_row_count].any() and not result[:, 3].any()


def test_tiles_that_are_constant_before_or_after_scaling_round_trip():
    rows = torch.tensor([1.0, 4.0]).repeat(32)
    for weight in (
        torch.zeros(64, 64),
        torch.full((64, 64), 3.0),
        rows[:, None].rsqrt().expand(64, 64),
    ):
        result = encode_and_decode(weight.contiguous(), Sensitivity(rows, torch.ones(64)))
        torch.testing.assert_close(result, weight, atol=0.01, rtol=0)


def test_a_tile_with_four_times_the_cost_gets_one_bit_more_within_limits():
    def allocate_tile_bits(*costs):
        trial = bit_allocation.TrialResult(np.ones(len(costs)), np.array(costs, float))
        return bit_allocation.allocate_bits({"a": trial}, 4)["a"].tolist()

    assert allocate_tile_bits(1, 4) == pytest.approx([3.5, 4.5])
    assert allocate_tile_bits(0, 1, 1, 1e30) == pytest.approx([2, 3, 3, 8])


def save_model_with_outlier_channels(directory):
    """Save a model with a few large channels and one low-magnitude layer, as real models have."""
    torch.manual_seed(0)
    sizes = {"hidden_size": 128, "intermediate_size": 256, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=256, num_hidden_layers=2, **sizes)
    model = transformers.LlamaForCausalLM(config).requires_grad_(False)
    for norm in (model.model.norm, model.model.layers[0].post_attention_layernorm):
        norm.weight[:4] = 20
    model.model.layers[1].post_attention_layernorm.weight.mul_(0.01)
    model.save_pretrained(directory)
    return model


def test_bit_allocation_lowers_divergence_at_equal_size(tmp_path):
    tokens = torch.randint(256, (4, 64), generator=torch.Generator().manual_seed(1))
    expected = save_model_with_outlier_channels(tmp_path / "model")(tokens).logits.log_softmax(-1)
    losses, sizes = [], []
    rng_state_before = torch.get_rng_state()
    for flags in ([], ["--equal-bits"], ["--quiet"]):
        target = tmp_path / f"packed{flags}"
        assert cli.main(["pack", str(tmp_path / "model"), str(target), *flags]) == 0
        actual = vcllm_comm.hf.load_packed(target)(tokens).logits.log_softmax(-1)
        losses.append((expected.exp() * (expected - actual)).sum(-1).mean())
        sizes.append(target.stat().st_size)
    assert losses[0] < losses[1] / 4 and sizes[0] == pytest.approx(sizes[1], rel=0.02)
    assert losses[0] == losses[2] and torch.equal(torch.get_rng_state(), rng_state_before)


def test_pack_downloads_a_hub_model_by_name(tmp_path, monkeypatch):
    cache_directory = tmp_path / "cached"
    save_model_with_outlier_channels(cache_directory)
    (cache_directory / "pytorch_model.bin").write_bytes(bytes(10**6))
    monkeypatch.chdir(tmp_path)
    with mock.patch.object(
        huggingface_hub, "snapshot_download", return_value=cache_directory
    ) as download:
        assert cli.main(["pack", "maker/model", "packed", "--equal-bits"]) == 0
        assert download.call_args.args == ("maker/model",)
        with pytest.raises(SystemExit, match=r"There is no absent\.safetensors\. Name a"):
            cli.main(["pack", "absent.safetensors", "other"])
        download.side_effect = OSError("404 Client Error.\n\nMore.")
        with pytest.raises(
            SystemExit, match=r"maker/absent is not a local path.*\(404 Client Error\)\. Check"
        ):
            cli.main(["pack", "maker/absent", "other"])
    assert b"pytorch_model" not in zipfile.ZipFile("packed").read("vcllm.json")
    assert vcllm_comm.hf.load_packed("packed").config.hidden_size == 128
