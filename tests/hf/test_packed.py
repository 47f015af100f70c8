"""Compares `load_packed` with the same file unpacked and loaded by transformers."""

import copy
import json
import re
import shutil
import threading
import zipfile
from unittest import mock

import peft
import pytest
import safetensors.torch
import torch
import transformers

import vcllm_comm
from helpers import FIXTURES, ROOT, compute_snr_db, create_hooked_model
from launching import TEXT, run_on_two_ranks, save_tiny_model
from support import usage
from support.ranks import run_ranks
from vcllm_comm import cli
from vcllm_comm.hf import load_packed
from vcllm_comm.inference import compressed_tensor, store
from vcllm_comm.inference.lazy import LazyWeight

TOKENS = torch.randint(3, 200, (2, 12), generator=torch.Generator().manual_seed(0))
SIZES = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2, "vocab_size": 200}
MODELS = {
    # Its tied embedding has three tiles, so it is decoded in bands.
    "llama": ("Llama", {"intermediate_size": 96, "vocab_size": 9000, "tie_word_embeddings": True}),
    "neox": ("GPTNeoX", {"intermediate_size": 96}),
    "gpt2": ("GPT2", {"n_positions": 64}),
    "olmo": ("Olmo", {"intermediate_size": 96}),
    "falcon": ("Falcon", {"bias": True}),
    "mixtral": ("Mixtral", {"intermediate_size": 96, "num_key_value_heads": 2}),
}


def run_command(*arguments):
    assert cli.main([*map(str, arguments), "--quiet"]) == 0


def save_model(architecture, directory, dtype=torch.float32, **overrides):
    torch.manual_seed(0)
    family, sizes = MODELS[architecture]
    token_ids = {"bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}
    config = getattr(transformers, f"{family}Config")(**SIZES | sizes | token_ids | overrides)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype)
    model.generation_config.max_new_tokens = 6
    model.save_pretrained(directory, max_shard_size="100KB" if architecture == "neox" else "1GB")
    return directory


def pack_and_unpack(source, *flags):
    run_command("pack", source, f"{source}.vcllm", *flags)
    run_command("unpack", f"{source}.vcllm", f"{source}.unpacked")
    return f"{source}.vcllm", f"{source}.unpacked"


def load_unpacked(directory, **options):
    return transformers.AutoModelForCausalLM.from_pretrained(directory, **options)


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return pack_and_unpack(save_model("llama", tmp_path_factory.mktemp("llama") / "model"))


def assert_equal_outputs(actual, expected):
    """A band's product may add its terms in a different order from the full matrix's."""
    assert (actual.dtype, actual.device) == (expected.dtype, expected.device)
    torch.testing.assert_close(actual(TOKENS).logits, expected(TOKENS).logits)
    for options in ({}, {"num_beams": 2}):
        assert torch.equal(actual.generate(TOKENS, **options), expected.generate(TOKENS, **options))


@pytest.mark.parametrize(
    ("architecture", "dtype", "flags"),
    [
        ("llama", torch.bfloat16, []),
        ("neox", torch.float16, ["--equal-bits", "--exclude", "*embed_in*"]),
        ("gpt2", torch.float32, []),
        ("falcon", torch.float32, []),
        ("olmo", torch.float32, ["--codec", "h264"]),
    ],
)
def test_packed_model_matches_unpacked_model(tmp_path, capsys, architecture, dtype, flags):
    packed_path, unpacked_path = pack_and_unpack(
        save_model(architecture, tmp_path / "model", dtype), *flags
    )
    assert "equal bits" not in capsys.readouterr().out
    actual, expected = load_packed(packed_path), load_unpacked(unpacked_path)
    assert_equal_outputs(actual, expected)
    assert actual.generate(TOKENS).shape == (2, 18) and isinstance(actual, type(expected))
    assert actual.num_parameters() < expected.num_parameters() / 4
    actual.tie_weights()
    with torch.inference_mode():
        assert_equal_outputs(actual, expected)
        rows = (model.get_input_embeddings().weight.detach()[3:5] for model in (actual, expected))
        assert torch.equal(*rows)
    assert_equal_outputs(actual.float(), expected.float())
    assert_equal_outputs(load_packed(packed_path, dtype=torch.float32), expected)


def test_legacy_file_runs_and_logs_a_warning(tmp_path, caplog):
    """The fixture was packed at 9d08568. Never regenerate it."""
    path = FIXTURES / "packed-v1/gpt2.vcllm"
    run_command("unpack", path, tmp_path / "unpacked")
    assert_equal_outputs(load_packed(path), load_unpacked(tmp_path / "unpacked"))
    assert "older format" in caplog.text


def add_adapters(model, **options):
    torch.manual_seed(0)
    adapters = peft.LoraConfig(
        r=4, target_modules="all-linear", init_lora_weights=False, task_type="CAUSAL_LM", **options
    )
    return peft.get_peft_model(model, adapters)


def compute_gradients_and_saved_shapes(model, autocast=False):
    saved_shapes = []

    def record_shape(tensor):
        saved_shapes.append(tensor.shape)
        return tensor

    with (
        torch.autograd.graph.saved_tensors_hooks(record_shape, lambda tensor: tensor),
        torch.autocast("cpu", enabled=autocast),
    ):
        loss = model(TOKENS, labels=TOKENS).loss
    loss.backward()
    return torch.cat(
        [p.grad.flatten() for p in model.parameters() if p.requires_grad]
    ), saved_shapes


@pytest.mark.parametrize("mode", ["plain", "autocast", "checkpointed", "dora", "trained head"])
def test_adapter_gradients_match_and_autograd_saves_no_weight(llama, mode):
    options = {"dora": {"use_dora": True}, "trained head": {"modules_to_save": ["lm_head"]}}
    results = []
    for model in (load_packed(llama[0]), load_unpacked(llama[1])):
        if mode == "checkpointed":
            model.activation_checkpointing_enable()
        model = add_adapters(model, **options.get(mode, {})).train()
        results.append(compute_gradients_and_saved_shapes(model, mode == "autocast"))
    (actual, packed_shapes), (expected, unpacked_shapes) = results
    assert compute_snr_db(expected, actual) > (30 if mode == "autocast" else 90)
    if mode == "plain":
        weight_shapes = {(64, 96), (96, 64), (64, 64), (64, 9000)}
        assert weight_shapes <= set(unpacked_shapes) and not weight_shapes & set(packed_shapes)


@pytest.mark.parametrize("architecture", ["gpt2", "falcon"])
def test_addmm_and_matmul_layers_save_no_weight(tmp_path, architecture):
    packed_path, unpacked_path = pack_and_unpack(
        save_model(architecture, tmp_path / "model"), "--equal-bits"
    )
    results = []
    for model in (load_packed(packed_path), load_unpacked(unpacked_path)):
        model.get_output_embeddings().register_forward_hook(lambda _, __, out: out.mul_(2))
        model = add_adapters(model, fan_in_fan_out=architecture == "gpt2").eval()
        results.append(compute_gradients_and_saved_shapes(model))
    (actual, packed_shapes), (expected, unpacked_shapes) = results
    assert (
        compute_snr_db(expected, actual) > 90
        and (64, 256) in unpacked_shapes
        and (64, 256) not in packed_shapes
    )


def test_matmul_error_releases_the_store_lock(llama):
    model = load_packed(llama[0])
    with pytest.raises(RuntimeError) as exception_info:
        model.lm_head(torch.ones(3))
    thread = threading.Thread(target=model, args=[TOKENS], daemon=True)
    thread.start()
    thread.join(30)
    assert exception_info.traceback and not thread.is_alive()


@torch.no_grad()
def test_t5_keeps_its_fp32_layers_in_float16(tmp_path):
    config = transformers.T5Config(
        vocab_size=200, d_model=64, d_ff=96, d_kv=32, num_layers=1, num_heads=2
    )
    transformers.T5ForConditionalGeneration(config).save_pretrained(tmp_path / "t5")
    packed_path, unpacked_path = pack_and_unpack(tmp_path / "t5")
    actual = load_packed(packed_path, dtype=torch.float16)
    expected = transformers.AutoModelForSeq2SeqLM.from_pretrained(
        unpacked_path, dtype=torch.float16
    )
    assert torch.equal(*(m(TOKENS, decoder_input_ids=TOKENS).logits for m in (actual, expected)))


@pytest.mark.parametrize(
    "convert", [torch.t, lambda w: w.view(2, 2, 16, 64).transpose(1, 2).reshape(64, 64)]
)
def test_matrix_that_transformers_rearranges_is_rejected(llama, convert):
    original_from_pretrained = transformers.LlamaForCausalLM.from_pretrained
    name = "layers.0.self_attn.q_proj.weight"

    def convert_and_load(*args, state_dict, **options):
        state_dict[f"model.{name}"] = convert(state_dict[f"model.{name}"])
        return original_from_pretrained(*args, state_dict=state_dict, **options)

    with (
        mock.patch.object(transformers.LlamaForCausalLM, "from_pretrained", convert_and_load),
        pytest.raises(vcllm_comm.ConfigError, match=f"converts model.{name}"),
    ):
        load_packed(llama[0])


def test_deepcopy_unpacks_and_packed_model_can_be_saved(llama, tmp_path):
    model = add_adapters(load_packed(llama[0]))
    before = model(TOKENS).logits
    merged = copy.deepcopy(model).merge_and_unload()
    merged.save_pretrained(tmp_path / "merged")
    assert compute_snr_db(before, merged(TOKENS).logits) > 90
    model.load_state_dict(model.state_dict())
    model.save_pretrained(tmp_path / "adapters")
    reloaded = peft.PeftModel.from_pretrained(load_packed(llama[0]), tmp_path / "adapters")
    assert torch.equal(reloaded(TOKENS).logits, before)
    torch.save(model.state_dict(), tmp_path / "state_dict.pt")
    unpacked_model = add_adapters(load_unpacked(llama[1]))
    unpacked_model.load_state_dict(torch.load(tmp_path / "state_dict.pt"))
    assert compute_snr_db(before, unpacked_model(TOKENS).logits) > 90 and torch.equal(
        model(TOKENS).logits, before
    )


def merge_adapters(model, **options):
    torch.manual_seed(0)
    adapters = peft.LoraConfig(target_modules=["q_proj", "lm_head"], init_lora_weights=False)
    return peft.get_peft_model(model, adapters).merge_and_unload(**options)


def resize_embeddings(model, vocabulary_size=9010):
    torch.manual_seed(0)
    model.resize_token_embeddings(vocabulary_size)
    return model


def load_doubled_weights(model):
    model.load_state_dict({name: 2 * value for name, value in model.state_dict().items()})
    return model


def edit_rows(model):
    model.get_input_embeddings().weight.data[TOKENS[0]] *= 2
    torch.nn.init.constant_(model.model.layers[0].mlp.up_proj.weight, 0.01)
    return model


CHANGES = {
    "to": lambda model: model.to(torch.bfloat16),
    "to, then a copy": lambda model: copy.deepcopy(model.bfloat16()),
    "merge": merge_adapters,
    "safe merge": lambda model: merge_adapters(model, safe_merge=True),
    "merge into a copy": lambda model: merge_adapters(copy.deepcopy(model.bfloat16())),
    "grow": resize_embeddings,
    "shrink a copy": lambda model: resize_embeddings(copy.deepcopy(model), 300),
    "load": load_doubled_weights,
    "edit": edit_rows,
}


@pytest.fixture(scope="module")
def untied(tmp_path_factory):
    directory = tmp_path_factory.mktemp("untied") / "model"
    return pack_and_unpack(
        save_model("llama", directory, tie_word_embeddings=False), "--equal-bits"
    )


@pytest.mark.filterwarnings("ignore:.*tie")
@pytest.mark.parametrize("change", CHANGES)
def test_mutations_match_the_unpacked_model(llama, untied, change, tmp_path):
    for packed_path, unpacked_path in (llama, untied):
        actual, expected = (
            CHANGES[change](load_packed(packed_path)),
            CHANGES[change](load_unpacked(unpacked_path)),
        )
        ties = [m.lm_head.weight is m.get_input_embeddings().weight for m in (actual, expected)]
        assert ties == [packed_path == llama[0]] * 2
        assert_equal_outputs(actual, expected)
        is_packed = isinstance(actual.model.layers[1].mlp.down_proj.weight, LazyWeight)
        assert is_packed == ("copy" not in change and change != "load")
        actual.save_pretrained(tmp_path / "actual")
        expected.save_pretrained(tmp_path / "expected")
        assert_equal_outputs(
            load_unpacked(tmp_path / "actual"), load_unpacked(tmp_path / "expected")
        )


def train_on_different_files(paths):
    model = add_adapters(load_packed(paths[torch.distributed.get_rank()]))
    model, _ = create_hooked_model(model, codec="quant")
    with pytest.raises(vcllm_comm.StateError, match="different weights"):
        model(TOKENS, labels=TOKENS).loss.backward()


def test_ranks_with_different_packed_files_are_rejected(llama, tmp_path):
    run_command(
        "pack", llama[0].removesuffix(".vcllm"), tmp_path / "other", "--bits", 3, "--equal-bits"
    )
    run_ranks(train_on_different_files, 2, [llama[0], tmp_path / "other"])


def test_trainer_fine_tunes_and_resumes_a_packed_model(llama, tmp_path):
    def run_trainer(checkpoint):
        settings = transformers.TrainingArguments(
            tmp_path, use_cpu=True, max_steps=4, save_steps=2, disable_tqdm=True, learning_rate=0.01
        )
        data = [{"input_ids": row, "labels": row} for row in TOKENS] * 16
        trainer = transformers.Trainer(add_adapters(load_packed(llama[0])), settings, None, data)
        before = trainer.model(TOKENS, labels=TOKENS).loss
        trainer.train(checkpoint)
        return before, trainer.model(TOKENS, labels=TOKENS).loss

    (before, after), (_, resumed) = run_trainer(None), run_trainer(tmp_path / "checkpoint-2")
    assert after < before - 0.05 and resumed == after


def test_concurrent_forward_passes_with_multithreaded_decoding(llama):
    model = load_packed(llama[0])
    results = []
    expected = model(TOKENS).logits
    with mock.patch("torch.get_num_threads", return_value=3):
        model = load_packed(llama[0])
        threads = [
            threading.Thread(target=lambda: results.append(model(TOKENS).logits)) for _ in range(6)
        ]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    assert len(results) == 6 and all(torch.equal(logits, expected) for logits in results)


class FakeStream:
    """A fake CUDA stream that records the events that it has waited for."""

    def __init__(self):
        self.awaited = set()

    def record_event(self):
        return object()

    def wait_event(self, event):
        self.awaited.add(event)

    def synchronize(self):
        pass


def test_side_stream_prefetches_units_without_overwriting_buffers_in_use(llama):
    main_stream, side_stream = FakeStream(), FakeStream()
    prefetch_misses = []
    fill_buffer, acquire_buffer = store.WeightStore._fill_buffer, store.WeightStore._acquire_buffer

    def fill_and_check(self, buffer, unit):
        was_decoded = buffer.unit is unit
        fill_buffer(self, buffer, unit)
        assert was_decoded or buffer.read_event in side_stream.awaited

    def record_and_acquire(self, unit):
        assert self._buffers[0].decoded_event in main_stream.awaited or not prefetch_misses
        prefetch_misses.append(all(buffer.unit is not unit for buffer in self._buffers))
        return acquire_buffer(self, unit)

    with (
        mock.patch.object(store, "create_side_stream", return_value=side_stream),
        mock.patch.multiple(
            store.WeightStore, _fill_buffer=fill_and_check, _acquire_buffer=record_and_acquire
        ),
        mock.patch.multiple(
            torch.cuda, current_stream=lambda _: main_stream, stream=mock.MagicMock()
        ),
        mock.patch.object(store, "_MAX_MODEL_FRACTION", 0),
    ):
        model = add_adapters(load_packed(llama[0]))
        for _ in range(3):
            del prefetch_misses[1:]
            model.zero_grad()
            actual, _ = compute_gradients_and_saved_shapes(model)
    assert len(prefetch_misses) > 30 and not any(prefetch_misses[1:])
    assert (
        compute_snr_db(
            compute_gradients_and_saved_shapes(add_adapters(load_unpacked(llama[1])))[0], actual
        )
        > 90
    )


def test_a_token_decodes_only_its_band_of_the_embedding(llama):
    embedding = load_packed(llama[0]).get_input_embeddings()
    rows = torch.tensor([[8999, 0], [4500, 0]])
    assert torch.equal(embedding(rows), load_unpacked(llama[1]).get_input_embeddings()(rows))
    embedding(torch.tensor([4500, 8999]))
    with mock.patch.object(
        compressed_tensor, "decode_packets", wraps=compressed_tensor.decode_packets
    ) as decode:
        embedding(torch.tensor([7]))
        sizes = [call.args[1].value_counts.sum() for call in decode.call_args_list]
    assert sizes == [3000 * 64]
    with pytest.raises(IndexError, match="9000 rows"):
        embedding(torch.tensor([9000]))


def measure_peak_megabytes(small_path, large_path):
    usage.disable_malloc_caching()
    # On processors with bf16 instructions, oneDNN allocates 8 MB for these shapes.
    torch.backends.mkldnn.enabled = False
    for path in (small_path, large_path):
        usage.reset_peak()
        before = usage.read_memory_mb()
        load_packed(path).generate(TOKENS[:1, :2], max_new_tokens=1)
    return usage.read_memory_mb("VmHWM") - before


def test_peak_memory_is_far_below_the_unpacked_size(llama, tmp_path):
    sizes = {"hidden_size": 384, "intermediate_size": 1024, "num_hidden_layers": 20}
    source = save_model(
        "llama", tmp_path / "model", torch.bfloat16, **sizes | {"vocab_size": 16000}
    )
    run_command("pack", source, tmp_path / "packed", "--bits", 3.5, "--equal-bits")
    (peak,) = run_ranks(measure_peak_megabytes, 1, llama[0], tmp_path / "packed")
    assert peak < (source / "model.safetensors").stat().st_size / 2.5e6


def test_unsupported_model_errors_name_the_cause(tmp_path, llama, capsys):
    def assert_load_fails(source, message, **options):
        target = tmp_path / f"{source.name}.vcllm"
        run_command("pack", source, target)
        assert "Every matrix gets equal bits" in capsys.readouterr().out
        with pytest.raises(vcllm_comm.ConfigError, match=f"Cannot run .*{message}.*unpack"):
            load_packed(target, **options)

    assert_load_fails(
        save_model("mixtral", tmp_path / "moe"), r"experts\.gate_up_proj, of a MixtralExperts"
    )
    assert_load_fails(save_model("olmo", tmp_path / "olmo") / "model.safetensors", "no config.json")
    config = json.loads((tmp_path / "olmo/config.json").read_text())
    for key, value, message in (
        ("model_type", "novel", "cannot read its config.json.*novel"),
        ("architectures", ["NovelModel"], "names NovelModel"),
    ):
        directory = shutil.copytree(tmp_path / "olmo", tmp_path / key)
        (directory / "config.json").write_text(json.dumps(config | {key: value}))
        assert_load_fails(directory, message)
    auto_class = transformers.AutoModelForCausalLM
    assert load_packed(tmp_path / "architectures.vcllm", model_class=auto_class)(
        TOKENS
    ).logits.any()
    with pytest.raises(vcllm_comm.ConfigError, match="atn_implementation is not an option"):
        load_packed(llama[0], atn_implementation="eager")
    with pytest.raises(vcllm_comm.ConfigError, match="contains no tokenizer"):
        vcllm_comm.hf.load_tokenizer(llama[0])
    assert load_packed(llama[0], attn_implementation="eager").config._attn_implementation == "eager"


def test_corruption_of_any_member_is_detected_on_load(tmp_path):
    source = save_model("olmo", tmp_path / "model")
    (source / "README.md").write_text("No loader reads this. " * 20)
    packed = tmp_path / "packed"
    run_command("pack", source, packed, "--equal-bits")
    valid_data = packed.read_bytes()
    corrupt_path = tmp_path / "bad"
    with zipfile.ZipFile(packed) as archive:
        member_midpoints = [
            member.header_offset + 31 + len(member.filename) + member.compress_size // 2
            for member in archive.filelist
        ]
    for offset in member_midpoints:
        for data in (
            valid_data[:offset],
            valid_data[:offset] + bytes([valid_data[offset] ^ 1]) + valid_data[offset + 1 :],
        ):
            corrupt_path.write_bytes(data)
            with pytest.raises(vcllm_comm.PacketError, match="bad: it is corrupt"):
                load_packed(corrupt_path)
    wrong_decoder = mock.patch.object(
        compressed_tensor, "decode_packets", return_value=torch.tensor([[0, 1]])
    )
    with wrong_decoder, pytest.raises(vcllm_comm.PacketError, match="other values here"):
        load_packed(packed)


def test_encoder_model_loads_with_original_or_new_head(tmp_path):
    config = transformers.BertConfig(**SIZES, intermediate_size=96)
    transformers.BertForMaskedLM(config).save_pretrained(tmp_path / "bert")
    packed_path, unpacked_path = pack_and_unpack(tmp_path / "bert")
    expected = transformers.AutoModelForMaskedLM.from_pretrained(unpacked_path)
    assert torch.equal(load_packed(packed_path)(TOKENS).logits, expected(TOKENS).logits)
    model_class = transformers.AutoModelForSequenceClassification
    assert load_packed(packed_path, model_class=model_class, num_labels=5)(TOKENS).logits.shape == (
        2,
        5,
    )


def test_the_example_trains_adapters_on_two_ranks(tmp_path):
    run_command("pack", save_tiny_model(tmp_path / "model", width=128), tmp_path / "packed")
    flags = ["--text", TEXT, "--steps", 20, "--tokens", 32, "--lr", 0.01, "--out", tmp_path / "out"]
    output = run_on_two_ranks(
        ROOT / "scripts/examples/train_packed.py", tmp_path / "packed", *flags
    )
    before, after, ratio = map(float, re.search(r"loss (\S+) to (\S+), on (\S+)x", output).groups())
    assert after < before - 0.2 and ratio > 10 and "are identical" in output
    saved = safetensors.torch.load_file(tmp_path / "out/adapter_model.safetensors")
    assert saved and all("lora" in name for name in saved)
