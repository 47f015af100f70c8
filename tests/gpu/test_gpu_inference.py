"""Packed models and the compressed cache, with real streams."""

import pytest
import torch

import vcllm_comm
from helpers import compute_snr_db, random_tensor
from vcllm_comm import cli

pytestmark = pytest.mark.gpu


def test_packed_model_matches_unpacked_in_a_third_of_the_memory(tmp_path, engine):
    transformers = pytest.importorskip("transformers", "5.27")
    sizes = {"hidden_size": 1024, "intermediate_size": 2048, "num_attention_heads": 8}
    config = transformers.LlamaConfig(vocab_size=16000, num_hidden_layers=16, **sizes)
    source, packed, unpacked = (str(tmp_path / name) for name in ("source", "packed", "back"))
    transformers.LlamaForCausalLM(config).bfloat16().save_pretrained(source)
    flags = [word for name, value in engine.items() for word in (f"--{name}", value)]
    assert cli.main(["pack", source, packed, "--bits", "3.5", "--device", "cuda", *flags]) == 0
    assert cli.main(["unpack", packed, unpacked]) == 0
    before = torch.cuda.memory_allocated()
    packed_model = vcllm_comm.hf.load_packed(packed, "cuda")
    packed_bytes = torch.cuda.memory_allocated() - before
    unpacked_model = transformers.AutoModelForCausalLM.from_pretrained(unpacked).cuda()
    assert packed_bytes < unpacked_model.get_memory_footprint() / 3
    for seed in range(5):
        outputs = []
        for model in (packed_model, unpacked_model):
            inputs = random_tensor(2, 64, 1024, seed=seed).cuda().bfloat16().requires_grad_()
            logits = model(inputs_embeds=inputs).logits
            outputs.append((logits, *torch.autograd.grad(logits.float().square().sum(), inputs)))
        assert all(
            compute_snr_db(expected, actual) > 35 for actual, expected in zip(*outputs, strict=True)
        )
    tokens = torch.arange(0, 16000, 500, device="cuda")[None]
    assert torch.equal(
        *(model.get_input_embeddings()(tokens) for model in (packed_model, unpacked_model))
    )


@pytest.mark.parametrize("offload", [False, True])
def test_cache_decodes_identically_on_gpu_and_cpu(offload):
    pytest.importorskip("transformers", "5.27")
    cache = vcllm_comm.hf.CompressedCache(offload=offload)
    keys = random_tensor(2, 4, 600, 64).cuda().bfloat16()
    for layer in range(16):
        cache.update(keys, -keys, layer)
    cpu_cache = vcllm_comm.hf.CompressedCache.from_bytes(cache.to_bytes())
    empty_keys = keys[..., :0, :]
    for layer in range(16):
        actual = torch.stack(cache.update(empty_keys, empty_keys, layer)).cpu()
        assert torch.equal(
            actual, torch.stack(cpu_cache.update(empty_keys.cpu(), empty_keys.cpu(), layer))
        )
        assert 12 < compute_snr_db(keys, actual[0]) < 18
