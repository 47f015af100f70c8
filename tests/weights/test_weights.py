import hashlib
import json
import os
import signal
import zipfile
from functools import partial
from unittest import mock

import pytest
import safetensors.torch
import torch
import torch.distributed as dist
from torch import nn
from tqdm import tqdm

import vcllm_comm
from helpers import FIXTURES, all_equal, compute_snr_db, flatten_tensors, random_tensor
from launching import save_tiny_model
from support import usage
from support.faults import fail_encoder, inject_on_rank
from support.ranks import run_ranks
from vcllm_comm import cli
from vcllm_comm.weights import archive, packing

TENSORS = {
    "matrix": random_tensor(128, 96),
    "half": random_tensor(16, 32, 3, 3).half(),
    "bfloat16": random_tensor(96, 96, seed=1).bfloat16(),
    "excluded.weight": random_tensor(96, 96, seed=2),
    "vector": random_tensor(5000),
    "double": random_tensor(80, 80).double(),
    "float8": random_tensor(80, 80).to(torch.float8_e4m3fn),
    "integer": torch.arange(6400).view(80, 80),
    "empty": torch.empty(0, 3),
}


def run_command(*arguments):
    assert cli.main([*map(str, arguments)]) == 0


@pytest.fixture
def model(tmp_path):
    safetensors.torch.save_file(TENSORS, tmp_path / "model", metadata={"format": "pt"})
    return tmp_path / "model"


@pytest.fixture
def packed(model):
    run_command("pack", model, model.with_name("packed"), "--bits", 3, "--exclude", "excluded.*")
    return model.with_name("packed")


@pytest.fixture(autouse=True)
def default_signals():
    """The tests may have been started with SIGHUP or SIGQUIT ignored, as under nohup."""
    previous = {n: signal.signal(n, signal.SIG_DFL) for n in (signal.SIGHUP, signal.SIGQUIT)}
    yield
    for number, handler in previous.items():
        signal.signal(number, handler)


def list_file_names(directory):
    return sorted(path.name for path in directory.iterdir())


def test_round_trip_is_lossy_only_for_matrices(model, packed, tmp_path, capsys):
    run_command("unpack", packed, tmp_path / "unpacked")
    assert "100%" in capsys.readouterr().err
    unpacked = safetensors.torch.load_file(tmp_path / "unpacked")
    saved_bytes = 0
    for name, tensor in TENSORS.items():
        assert (unpacked[name].dtype, unpacked[name].shape) == (tensor.dtype, tensor.shape)
        if name in ("matrix", "half", "bfloat16"):
            assert 14 < compute_snr_db(tensor, unpacked[name]) < 18
            saved_bytes += tensor.nbytes - tensor.numel() * 3 / 8
        else:
            assert torch.equal(unpacked[name].double(), tensor.double())
    assert 0 < packed.stat().st_size - (model.stat().st_size - saved_bytes) < 2000
    assert safetensors.safe_open(tmp_path / "unpacked", "pt").metadata() == {"format": "pt"}


def test_hugging_face_directory_loads_after_round_trip(tmp_path):
    import transformers

    source = save_tiny_model(tmp_path / "source")
    original = transformers.AutoModelForCausalLM.from_pretrained(source)
    (source / "model.safetensors").unlink()
    original.save_pretrained(source, max_shard_size="100KB")
    for name in ("notes/read me", ".git/history"):
        (source / name).parent.mkdir()
        (source / name).write_text("é")
    run_command("pack", source, tmp_path / "packed", "--bits", 6, "--codec", "h264", "--quiet")
    run_command("unpack", tmp_path / "packed", tmp_path / "unpacked")
    assert list_file_names(tmp_path / "unpacked") == list_file_names(source)[1:]
    assert (tmp_path / "unpacked/notes/read me").read_text() == "é"
    assert len(list(source.glob("*.safetensors"))) > 1
    unpacked = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "unpacked")
    tokens = torch.arange(40)[None]
    assert 20 < compute_snr_db(original(tokens).logits, unpacked(tokens).logits) < 60


def test_format_1_file_unpacks_identically(tmp_path):
    """The fixture is in released format 1. Never regenerate it."""
    run_command("unpack", FIXTURES / "packed-v1/model.vcllm", tmp_path / "unpacked")
    digests = {
        path.name: hashlib.sha256(path.read_bytes()).hexdigest()
        for path in (tmp_path / "unpacked").iterdir()
    }
    assert digests == json.loads((FIXTURES / "packed-v1/expected.json").read_text())


def assert_fails_without_changes(message, directory, *arguments):
    before = {path: path.is_file() and path.read_bytes() for path in directory.rglob("*")}
    with pytest.raises(SystemExit, match=message):
        run_command(*arguments)
    assert {path: path.is_file() and path.read_bytes() for path in directory.rglob("*")} == before


def test_nothing_is_overwritten(model, packed, tmp_path):
    (tmp_path / "directory").mkdir()
    (tmp_path / "link").symlink_to("nowhere")
    for target in (model, packed, tmp_path / "directory", tmp_path / "link"):
        assert_fails_without_changes("exists already", tmp_path, "pack", model, target)
        assert_fails_without_changes("exists already", tmp_path, "unpack", packed, target)

    def create_target_and_compress(*args, compress=packing.compress_weight, **options):
        (tmp_path / "new").write_text("existing")
        return compress(*args, **options)

    with (
        mock.patch.object(packing, "compress_weight", create_target_and_compress),
        pytest.raises(SystemExit, match="exists"),
    ):
        run_command("pack", model, tmp_path / "new")
    assert (tmp_path / "new").read_text() == "existing"


@pytest.mark.parametrize(
    ("side_effect", "message"),
    [
        (OSError(28, "No space left on device"), "No space left"),
        (KeyboardInterrupt, "Stopped"),
        *(
            (lambda *_, number=number, **__: os.kill(os.getpid(), number), "Stopped")
            for number in (signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)
        ),
    ],
)
def test_failure_leaves_no_partial_output(model, packed, tmp_path, side_effect, message):
    with mock.patch.object(packing, "compress_weight", side_effect=side_effect):
        assert_fails_without_changes(message, tmp_path, "pack", model, tmp_path / "new")
    with mock.patch.object(archive, "decompress", side_effect=side_effect):
        assert_fails_without_changes(message, tmp_path, "unpack", packed, tmp_path / "new")


def test_ignored_sighup_does_not_stop_unpacking(packed, tmp_path):
    def send_sighup_and_decompress(*args, decompress=archive.decompress, **options):
        os.kill(os.getpid(), signal.SIGHUP)
        return decompress(*args, **options)

    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    with mock.patch.object(archive, "decompress", send_sighup_and_decompress):
        run_command("unpack", packed, tmp_path / "unpacked")
    assert safetensors.torch.load_file(tmp_path / "unpacked").keys() == TENSORS.keys()


def test_error_names_the_missing_shard(tmp_path):
    source = tmp_path / "source"
    source.mkdir()
    first, second = (f"model-0000{number}-of-00002.safetensors" for number in (1, 2))
    safetensors.torch.save_file({"a": random_tensor(64, 64)}, source / first)
    assert_fails_without_changes(f"{second} is missing", tmp_path, "pack", source, tmp_path / "new")
    safetensors.torch.save_file({"b": random_tensor(64, 64)}, source / second)
    index = source / "model.safetensors.index.json"
    for text, message in (
        (json.dumps({"weight_map": {"a": first, "c": "c.safetensors"}}), "c.safetensors is miss"),
        (json.dumps({"weight_map": {"a": first, "c": second}}), f"{second} lacks c"),
        ('{"weight_map": {', "index.json is corrupt"),
    ):
        index.write_text(text)
        assert_fails_without_changes(message, tmp_path, "pack", source, tmp_path / "new")


def test_corrupt_zip_directory_is_harmless_or_raises_one_line_error(tmp_path):
    safetensors.torch.save_file(
        {"a": random_tensor(64, 64), "b": random_tensor(9)}, tmp_path / "model"
    )
    run_command("pack", tmp_path / "model", tmp_path / "packed", "--quiet")
    run_command("unpack", tmp_path / "packed", tmp_path / "valid", "--quiet")
    valid_data = (tmp_path / "packed").read_bytes()
    corrupt_path, output_path = tmp_path / "bad", tmp_path / "unpacked"
    error_count = 0
    for offset in range(valid_data.index(b"PK\x01\x02"), len(valid_data)):
        for mask in (1, 12, 255):
            corrupt_path.write_bytes(
                valid_data[:offset] + bytes([valid_data[offset] ^ mask]) + valid_data[offset + 1 :]
            )
            try:
                packing.unpack_model(
                    corrupt_path, output_path, torch.device("cpu"), partial(tqdm, disable=True)
                )
            except vcllm_comm.PacketError as error:
                assert str(error).endswith("Copy or pack it again.") and "\n" not in str(error)
                error_count += 1
            else:
                assert output_path.read_bytes() == (tmp_path / "valid").read_bytes()
                output_path.unlink()
    assert error_count > 200 and list_file_names(tmp_path) == ["bad", "model", "packed", "valid"]


def test_invalid_input_errors_name_the_cause(model, packed, tmp_path):
    output_path, invalid_path = tmp_path / "new", tmp_path / "bad"
    assert_fails_without_changes("There is no", tmp_path, "pack", invalid_path, output_path)
    assert_fails_without_changes(
        "There is no directory", tmp_path, "pack", model, invalid_path / "new"
    )
    assert_fails_without_changes(
        r"contains no \.safetensors", tmp_path, "pack", tmp_path, output_path
    )
    (tmp_path / "awq").mkdir()
    (tmp_path / "awq/model.safetensors").write_bytes(model.read_bytes())
    (tmp_path / "awq/config.json").write_text('{"quantization_config": {}}')
    assert_fails_without_changes(
        "quantised already", tmp_path, "pack", tmp_path / "awq", output_path
    )
    (tmp_path / "awq/model.safetensors").unlink()
    unreadable = mock.patch("os.scandir", side_effect=PermissionError(13, "Permission denied"))
    with unreadable, pytest.raises(SystemExit, match="Permission denied"):
        run_command("pack", tmp_path / "awq", output_path)
    assert_fails_without_changes(
        "matches no parameter", tmp_path, "pack", model, output_path, "--exclude", "absent"
    )
    assert_fails_without_changes("bits must be", tmp_path, "pack", model, output_path, "--bits", 16)
    assert_fails_without_changes("Cannot unpack", tmp_path, "unpack", model, output_path)
    for data in (b"", b"version https://git-lfs", model.read_bytes()[:50], model.read_bytes()[:-1]):
        invalid_path.write_bytes(data)
        assert_fails_without_changes("Cannot pack", tmp_path, "pack", invalid_path, output_path)
    valid_data = packed.read_bytes()
    for offset in range(200, len(valid_data) - 1500, len(valid_data) // 9):
        for data in (
            valid_data[:offset],
            valid_data[:offset] + bytes([valid_data[offset] ^ 1]) + valid_data[offset + 1 :],
        ):
            invalid_path.write_bytes(data)
            assert_fails_without_changes(
                "Cannot unpack", tmp_path, "unpack", invalid_path, output_path
            )


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"format": 2}, r"format 2.*Upgrade"),
        (
            {"files": [{"name": "../escaped", "parts": []}], "is_folder": True},
            "outside its directory",
        ),
    ],
)
def test_invalid_manifest_is_rejected(tmp_path, overrides, message):
    with zipfile.ZipFile(tmp_path / "bad", "w") as file:
        file.writestr("vcllm.json", json.dumps({"format": 1} | overrides))
    assert_fails_without_changes(message, tmp_path, "unpack", tmp_path / "bad", tmp_path / "new")


def measure_peak_megabytes(directory):
    usage.disable_malloc_caching()
    vcllm_comm.decompress(vcllm_comm.compress(random_tensor(512, 512), codec="quant"))
    for arguments in (("pack", "model", "packed"), ("unpack", "packed", "unpacked")):
        usage.reset_peak()
        before = usage.read_memory_mb()
        run_command(arguments[0], directory / arguments[1], directory / arguments[2])
        yield usage.read_memory_mb("VmHWM") - before


def measure_max_peak_megabytes(directory):
    return max(measure_peak_megabytes(directory))


def test_peak_memory_scales_with_the_largest_tensor(tmp_path):
    tensors = {str(index): random_tensor(512, 512, seed=index) for index in range(60)}
    safetensors.torch.save_file(tensors, tmp_path / "model")
    assert run_ranks(measure_max_peak_megabytes, 1, tmp_path)[0] < 15


def test_a_parameters_small_rows_keep_their_precision():
    weight = random_tensor(256, 256)
    weight[:128] *= 30

    def measure_small_rows_snr_db(tensor, **options):
        return compute_snr_db(
            weight[128:], vcllm_comm.decompress(vcllm_comm.compress(tensor, 3, **options))[128:]
        )

    assert (
        measure_small_rows_snr_db(nn.Parameter(weight))
        == measure_small_rows_snr_db(weight, noise="relative")
        > 14
    )
    assert (
        measure_small_rows_snr_db(weight) > 14
        and measure_small_rows_snr_db(nn.Parameter(weight), noise="even") < 6
    )
    with pytest.raises(vcllm_comm.ConfigError, match="Did you mean 'relative'"):
        measure_small_rows_snr_db(weight, noise="relativ")


@pytest.mark.parametrize("codec", ["quant", "h264"])
def test_column_with_large_mean_keeps_its_precision(codec):
    weight = random_tensor(1024, 256)
    weight[:, :3] += 150
    data = vcllm_comm.compress(weight, 4, codec=codec, noise="relative")
    errors = (vcllm_comm.decompress(data) - weight).square().mean(0).sqrt()
    assert errors[:3].max() < 0.3 and errors[3:].max() < 0.15
    assert 8 * len(data) / weight.numel() == pytest.approx(4, rel=0.05)


def create_tied_model():
    torch.manual_seed(dist.get_rank())
    model = nn.Sequential(*(nn.Linear(96, 96) for _ in range(4)), nn.BatchNorm1d(96))
    model[1].weight = model[0].weight
    model.register_buffer("table", torch.randn(96, 96))
    return model


def broadcast_tied_model(identical):
    model = create_tied_model()
    before = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    bytes_sent = vcllm_comm.broadcast(model, 1, bits=4, exclude=["3.*"], identical=identical)
    assert bytes_sent == pytest.approx(96 * 96 * (2 * 4 + 2 * 0.5) + 96 * 8 * 4, rel=0.01)
    return before, model.state_dict()


@pytest.mark.parametrize("identical", [False, True])
def test_broadcast(identical):
    (_, first), (source_before, source_after), (_, third) = run_ranks(
        broadcast_tied_model, 3, identical
    )
    assert all_equal([flatten_tensors(first.values()), flatten_tensors(third.values())])
    assert torch.equal(
        flatten_tensors(source_after.values()),
        flatten_tensors((first if identical else source_before).values()),
    )
    for name, tensor in source_before.items():
        if name in ("0.weight", "1.weight", "2.weight"):
            assert 18 < compute_snr_db(tensor, first[name]) < 26
        else:
            assert torch.equal(tensor, first[name])


def run_failing_broadcasts():
    model = create_tied_model()
    before = flatten_tensors(model.state_dict().values())
    with pytest.raises(vcllm_comm.ConfigError, match="shapes and dtypes differs"):
        vcllm_comm.broadcast(nn.Linear(96, 96 + dist.get_rank()))
    with pytest.raises(vcllm_comm.ConfigError, match="not one of the group's"):
        vcllm_comm.broadcast(model, 2)
    with pytest.raises(vcllm_comm.ConfigError, match="meta device"):
        vcllm_comm.broadcast(nn.Linear(9, 9, device="meta" if dist.get_rank() else "cpu"))
    vcllm_comm.compress(random_tensor(99, 99), 4)  # Run the codec's set-up check before it fails.
    with (
        inject_on_rank(0, fail_encoder("h264")),
        pytest.raises(vcllm_comm.ExchangeError, match=r"no model has changed \(rank 0: 0\.weight"),
    ):
        vcllm_comm.broadcast(model)
    assert torch.equal(flatten_tensors(model.state_dict().values()), before)


def test_failed_broadcast_raises_on_all_ranks_and_changes_no_model():
    run_ranks(run_failing_broadcasts, 2)


def broadcast_between_replicas():
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(96, 96))
    bytes_sent = vcllm_comm.broadcast(model)
    assert bytes_sent < model.module.weight.nbytes / 6
    return flatten_tensors(model.parameters())


def test_replicas_under_ddp_are_identical_after_a_broadcast():
    assert torch.equal(*run_ranks(broadcast_between_replicas, 2))
