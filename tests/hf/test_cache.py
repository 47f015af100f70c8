import copy
import functools
import io
import pickle
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import transformers

import vcllm_comm
from helpers import FIXTURES, compute_snr_db, random_tensor
from support.ranks import run_ranks
from vcllm_comm.codec.encoder import Encoder
from vcllm_comm.codec.format.packet import append_checksum
from vcllm_comm.hf import CompressedCache
from vcllm_comm.inference import compressed_tensor

SIZES = {"exact_tokens": 8, "block_tokens": 32}
PROMPTS = torch.randint(1, 100, (2, 80), generator=torch.Generator().manual_seed(0))


@functools.cache
def create_model(architecture):
    torch.manual_seed(0)
    common = {"vocab_size": 100, "bos_token_id": None, "eos_token_id": None, "pad_token_id": 0}
    if architecture == "gpt2":
        config = transformers.GPT2Config(n_embd=128, n_layer=2, n_head=2, **common)
    else:
        sizes = {"hidden_size": 256, "intermediate_size": 64, "num_hidden_layers": 2}
        heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "sliding_window": 60}
        config = transformers.MistralConfig(**sizes, **heads, **common)
    return transformers.AutoModelForCausalLM.from_config(config).eval()


def create_filled_cache(dtype=torch.float32, token_count=100):
    cache = CompressedCache(**SIZES)
    keys = random_tensor(3, 2, token_count, 64).to(dtype)
    cache.update(keys, -2 * keys, 0)
    return cache, keys


def read_contents(cache):
    layer = cache.layers[0]
    return torch.stack(cache.update(layer.keys[..., :0, :], layer.values[..., :0, :], 0))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_only_older_tokens_are_compressed(dtype):
    cache, keys = create_filled_cache(dtype)
    actual_keys, actual_values = read_contents(cache)
    assert (cache.get_seq_length(), actual_keys.dtype) == (100, dtype)
    assert torch.equal(actual_keys[..., 64:, :], keys[..., 64:, :])
    assert 12 < compute_snr_db(-2 * keys[..., :64, :], actual_values[..., :64, :]) < 18
    memory = cache.memory()
    assert memory["as_fp16"] == 2 * 2 * keys[..., :64, :].numel() > 5 * memory["compressed"]
    assert memory["exact"] == 2 * cache.layers[0].keys.untyped_storage().nbytes()


def test_sequences_are_reordered_repeated_and_cropped_without_further_loss():
    cache, _ = create_filled_cache()
    before = read_contents(cache)
    cache.reorder_cache(torch.tensor([2, 0, 0]))
    cache.batch_repeat_interleave(2)
    cache.batch_select_indices(torch.tensor([1, 2]))
    assert torch.equal(read_contents(cache), before[:, [2, 0]])
    cache.crop(-65)
    assert torch.equal(read_contents(cache), before[:, [2, 0], :, :35])
    cache.reset()
    assert cache.get_seq_length() == 0 and not any(cache.memory().values())


@pytest.mark.parametrize("architecture", ["gpt2", "mistral"])
@pytest.mark.parametrize(
    "generate_options", [{}, {"num_beams": 3}, {"prompt_lookup_num_tokens": 3}], ids=str
)
def test_generate(architecture, generate_options):
    prompts = PROMPTS[: 1 if "prompt_lookup_num_tokens" in generate_options else 2].clone()
    prompts[1:, :5] = 0
    options = {
        "max_new_tokens": 30,
        "return_dict_in_generate": True,
        "output_logits": True,
    } | generate_options
    cache = CompressedCache(8, **SIZES)
    expected, actual = (
        create_model(architecture).generate(
            prompts, attention_mask=prompts != 0, **options, **cache_options
        )
        for cache_options in ({}, {"cache": cache})
    )
    assert actual.sequences.shape == (len(prompts), 110) and cache.get_seq_length() >= 109
    assert torch.equal(actual.sequences[:, :85], expected.sequences[:, :85])
    assert 35 < compute_snr_db(expected.logits[2], actual.logits[2]) < 100
    assert len(cache.layers[0].blocks) == 3


@torch.no_grad()
def transfer_cache_and_continue():
    if dist.get_rank() == 0:
        cache = CompressedCache(**SIZES)
        create_model("gpt2")(PROMPTS, cache=cache)
        cache.send(1)
    else:
        cache = CompressedCache.receive(0)
    assert cache.memory()["compressed"]
    chunks = PROMPTS.split(40, dim=1)
    return torch.cat([create_model("gpt2")(chunk, cache=cache).logits for chunk in chunks])


def test_received_cache_gives_identical_logits():
    assert torch.equal(*run_ranks(transfer_cache_and_continue, 2))


def test_format_1_cache_decodes_identically():
    """The fixture is in released format 1. Never regenerate it."""
    cache = CompressedCache.from_bytes((FIXTURES / "cache-v1/cache.bin").read_bytes())
    assert torch.equal(read_contents(cache), torch.load(FIXTURES / "cache-v1/expected.pt"))


def test_invalid_bytes_and_settings_are_rejected():
    data = create_filled_cache()[0].to_bytes()
    newer_format = io.BytesIO()
    for invalid_data in (b"", data[:-9], data[:999] + bytes([data[999] ^ 1]) + data[1000:]):
        with pytest.raises(vcllm_comm.StateError, match="truncated or corrupt"):
            CompressedCache.from_bytes(invalid_data)
    torch.save({"format": 2}, newer_format)
    with pytest.raises(vcllm_comm.StateError, match="Upgrade"):
        CompressedCache.from_bytes(append_checksum(newer_format.getvalue()))
    for options in ({"bits": 0}, {"block_tokens": 8}, {"exact_tokens": -1}):
        with pytest.raises(vcllm_comm.ConfigError, match=next(iter(options))):
            CompressedCache(**options)


def create_deep_cache(**options):
    """Return a cache of 16 layers, each with 2 sequences and 5 blocks, and its keys."""
    cache = CompressedCache(**SIZES, **options)
    keys = [random_tensor(2, 2, 170, 64, seed=layer) for layer in range(16)]
    for layer, layer_keys in enumerate(keys):
        cache.update(layer_keys, -layer_keys, layer)
    return cache, keys


def decode_layers(cache, layers=range(16)):
    no_tokens = torch.empty(2, 2, 0, 64)
    return {layer: torch.stack(cache.update(no_tokens, no_tokens, layer)) for layer in layers}


def test_blocks_and_layers_are_encoded_and_decoded_in_batches():
    with mock.patch.object(Encoder, "encode", autospec=True, side_effect=Encoder.encode) as encode:
        create_filled_cache()
        encode.reset_mock()
        cache, keys = create_deep_cache()
    assert encode.call_count == 16 * 2
    with mock.patch.object(
        compressed_tensor, "decode_packets", wraps=compressed_tensor.decode_packets
    ) as decode:
        decoded = decode_layers(cache)
    assert decode.call_count == 8
    for layer, layer_keys in enumerate(keys):
        assert 12 < compute_snr_db(torch.stack([layer_keys, -layer_keys]), decoded[layer]) < 18
    expected = vcllm_comm.decompress(cache.layers[5].blocks[3][1][0].to_bytes())
    assert torch.equal(decoded[5][0, 1, :, 96:128], expected.transpose(0, 1))


def test_out_of_order_updates_return_no_stale_tokens():
    cache, _ = create_deep_cache()
    before = decode_layers(cache)
    copied = copy.deepcopy(cache)
    decode_layers(cache, [0])  # This also decodes layer 1, which is in the same group.
    cache.reorder_cache(torch.tensor([1, 1]))
    for layer, decoded in decode_layers(cache, [1, 15, 3, 2, 0]).items():
        assert torch.equal(decoded, before[layer][:, [1, 1]])
    assert cache.memory()["compressed"] == copied.memory()["compressed"] / 2
    assert torch.equal(decode_layers(pickle.loads(pickle.dumps(copied)))[9], before[9])


@pytest.mark.parametrize("case", ["h264", "not finite", "small", "other values"])
def test_edge_case_blocks_round_trip(case):
    cache = CompressedCache(**SIZES, codec="h264" if case == "h264" else "quant")
    keys = random_tensor(2, 2, 110, 16 if case == "small" else 64)
    values = -keys.repeat(1, 1, 1, 2 if case == "other values" else 1)
    keys[1, 0, 40, 3] = torch.inf if case == "not finite" else 0
    cache.update(keys, values, 0)
    for tested_cache in (cache, CompressedCache.from_bytes(cache.to_bytes())):
        decoded = tested_cache.update(keys[..., :0, :], values[..., :0, :], 0)
        for expected, actual in zip((keys, values), decoded, strict=True):
            assert torch.equal(expected.isinf(), actual.isinf())
            assert compute_snr_db(expected.nan_to_num(0, 0), actual.nan_to_num(0, 0)) > 10
