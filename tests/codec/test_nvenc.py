"""The real PyNvVideoCodec over the stand-in driver."""

import logging
import shutil
import sys
import threading

import pytest
import torch

import vcllm_comm
from helpers import (
    CPU,
    all_equal,
    compute_real_gradients,
    compute_snr_db,
    create_hooked_model,
    create_mlp,
    flatten_tensors,
    run_command,
    train_steps,
)
from nvidia_stand_in import Driver
from nvidia_stand_in.torch_cuda import GPU, TorchCuda
from support.ranks import run_ranks
from vcllm_comm import EngineError, cli
from vcllm_comm.codec.engines import select
from vcllm_comm.codec.engines.registry import CodecEntry
from vcllm_comm.codec.engines.video.nvenc import NvencEngine
from vcllm_comm.codec.engines.video.nvenc_session import OUTPUT_DELAY

DOCTOR = [sys.executable, "-c", "from vcllm_comm.cli import main; exit(main())", "doctor"]


@pytest.fixture
def gpu_device(monkeypatch):
    """A CUDA device for `auto` to select by. The codecs are opened on the CPU."""
    original_open = CodecEntry.open
    monkeypatch.setattr(CodecEntry, "open", lambda entry, _: original_open(entry, CPU))
    return torch.device("cuda", 0)


def get_gradient():
    return compute_real_gradients()["blocks.0.mlp.1.weight"]


def create_uniform_frames(engine, count):
    """Returns uniform frames, each with a different brightness and none grey."""
    brightnesses = torch.arange(20, 20 + 8 * count, 8, dtype=torch.uint8)
    return brightnesses.view(-1, 1, 1).expand(-1, *engine.frame_shape).contiguous()


@pytest.mark.parametrize("codec", ["auto", "h264"])
def test_tensors_meet_their_rate_in_one_session(cuda, codec):
    for bits in (1.5, 2, 2.5):
        data = vcllm_comm.compress(get_gradient(), bits, codec=codec, backend="nvenc")
        assert 8 * len(data) / get_gradient().numel() == pytest.approx(bits, rel=0.05)
    decoded = vcllm_comm.decompress(data, backend="nvenc")
    assert torch.equal(decoded, vcllm_comm.decompress(data, backend="software"))
    assert compute_snr_db(get_gradient(), decoded) > 18
    controls = cuda.driver.controls
    assert (controls.encoders_initialised, controls.live_session_count) == (1, 1)
    assert controls.frames_decoded > 1
    assert controls.last_device == GPU


def test_decoding_opens_no_encoder_session(cuda):
    """Decoding must work at the session cap, and on GPUs that have NVDEC but no NVENC."""
    data = vcllm_comm.compress(get_gradient(), backend="software")
    cuda.driver.controls.has_encoder = False
    assert torch.equal(vcllm_comm.decompress(data, backend="nvenc"), vcllm_comm.decompress(data))
    assert cuda.driver.controls.frames_decoded == 1


def test_auto_decodes_in_software_where_nvdec_does_not_open(cuda, gpu_device, caplog):
    cuda.driver.controls.decoder_count = 0
    assert select.select_codec("auto", "h264", gpu_device, None).backend == "software"
    assert "has no NVDEC for h264" in caplog.text


def test_engine_streams_synchronise_with_caller_stream(cuda):
    engine = NvencEngine("h264", CPU)
    frames = torch.full((1, *engine.frame_shape), 100, dtype=torch.uint8)
    caller = torch.cuda.Stream(CPU)
    cuda.waits.clear()
    with torch.cuda.stream(caller):
        engine.decode(engine.encode(frames, 26), engine.frame_shape)
    (encoder, _), (decoder, _), _ = cuda.waits
    caller_handle = caller.cuda_stream
    assert not {encoder, decoder} & {0, caller_handle}
    assert cuda.waits == [
        (encoder, caller_handle),
        (decoder, caller_handle),
        (caller_handle, decoder),
    ]
    engine.close()


def test_new_rate_replaces_session_at_session_cap(cuda):
    cuda.driver.controls.session_cap = 1
    for bits in (2, 4, 2):
        data = vcllm_comm.compress(get_gradient(), bits, codec="h264", backend="nvenc")
        assert compute_snr_db(get_gradient(), vcllm_comm.decompress(data)) > 15
    assert cuda.driver.controls.encoders_initialised == 3


@pytest.mark.parametrize(
    ("gpu_name", "rank_count", "session_cap", "session_count"),
    [("GeForce", 1, 8, 3), ("GeForce", 4, 8, 2), ("GeForce", 16, 8, 1), ("L40S", 8, 8, 3),
     ("GeForce", 1, 2, 2)],
)  # fmt: skip
def test_every_encoder_that_the_budget_allows_gets_frames(
    cuda, monkeypatch, gpu_name, rank_count, session_cap, session_count
):
    controls = cuda.driver.controls
    cuda.gpu_name = gpu_name
    controls.encoder_count = 3
    controls.session_cap = session_cap
    monkeypatch.setenv("LOCAL_WORLD_SIZE", str(rank_count))
    engine = NvencEngine("h264", CPU)
    frames = create_uniform_frames(engine, 4)
    pictures = engine.encode(frames, 26)
    assert (
        controls.live_session_count
        == len({stream for stream, _ in cuda.waits} - {0})
        == session_count
    )
    assert (engine.decode(pictures, engine.frame_shape).int() - frames).abs().max() < 3
    if rank_count == 4:
        engine.encode(frames[:1], 22)
        assert controls.live_session_count == 2  # Two rates share the budget.
    engine.close()


@pytest.mark.parametrize("encoder_count", [1, 3])
def test_the_host_waits_for_a_frame_only_with_later_ones_in_flight(cuda, encoder_count):
    cuda.driver.controls.encoder_count = encoder_count
    engine = NvencEngine("h264", CPU)
    for count in (12, 5):  # The first call's filler frames are in flight during the second.
        frames = create_uniform_frames(engine, count)
        decoded = engine.decode(engine.encode(frames, 26), engine.frame_shape)
        assert (decoded.int() - frames).abs().max() < 3
    assert (
        len(cuda.driver.queue_depths) == 17
        and min(cuda.driver.queue_depths) > encoder_count * OUTPUT_DELAY
    )
    engine.close()


def test_pictures_are_decoded_in_parallel(cuda):
    cuda.driver.controls.decoder_count = 2
    engine = NvencEngine("h264", CPU)
    frames = create_uniform_frames(engine, 8)
    pictures = engine.encode(frames, 26)
    cuda.driver.decode_callback = threading.Barrier(4, timeout=20).wait
    assert (engine.decode(pictures, engine.frame_shape).int() - frames).abs().max() < 3
    engine.close()


def test_a_sender_leaves_no_copy_on_the_default_stream(cuda):
    """Such a copy would queue behind the backward pass, so the sender would read a stale frame."""
    for tensor in (get_gradient(), -get_gradient()):
        data = vcllm_comm.compress(tensor, codec="h264", backend="nvenc")
        assert compute_snr_db(tensor, vcllm_comm.decompress(data)) > 18
    select.close_codecs()
    assert cuda.driver.cuda.count_pending_copies() == 0


@pytest.mark.parametrize("codec", ["h264", "hevc"])
def test_invalid_headers_fail_at_setup(cuda, gpu_device, caplog, codec):
    cuda.driver.writes_invalid_headers = True
    with pytest.raises(EngineError, match="receivers would reject"):
        vcllm_comm.compress(get_gradient(), codec=codec, backend="nvenc")
    assert select.select_codec("auto", "auto", gpu_device, 2).name == "quant"
    assert "receivers would reject" in caplog.text


def test_a_failed_session_is_replaced(cuda):
    first = vcllm_comm.compress(get_gradient(), codec="h264", backend="nvenc")
    cuda.driver.controls.frames_until_failure = 2
    with pytest.raises(EngineError, match="failed to encode"):
        vcllm_comm.compress(get_gradient(), codec="h264", backend="nvenc")
    cuda.driver.controls.frames_until_failure = -1
    second = vcllm_comm.compress(get_gradient(), codec="h264", backend="nvenc")
    assert torch.equal(vcllm_comm.decompress(second), vcllm_comm.decompress(first))


@pytest.mark.parametrize(
    ("control", "cause"), [("has_encoder", "has no NVENC"), ("session_cap", "session cap")]
)
def test_session_error_names_its_cause(cuda, capsys, control, cause):
    setattr(cuda.driver.controls, control, 0)
    with pytest.raises(EngineError, match=cause):
        vcllm_comm.compress(get_gradient(), backend="nvenc")
    assert cli.main(["doctor", "--require", "nvenc"]) == 1
    report = " ".join(capsys.readouterr().out.split())
    assert cause in report
    assert "auto takes software h264" in report


def test_doctor_verifies_nvenc(cuda, capsys):
    assert cli.main(["doctor", "--require", "nvenc"]) == 0
    report = capsys.readouterr().out
    assert report.count("works") == 5
    assert "nvenc hevc     works" in report


def test_doctor_without_a_driver(driver_directory):
    result = run_command(*DOCTOR)
    assert result.returncode == 0
    assert "No NVIDIA driver" in result.stdout
    assert result.stdout.count("works") == 3


def test_doctor_in_a_container_without_the_video_capability(driver_directory, tmp_path):
    shutil.copy(driver_directory / "libcuda.so.1", tmp_path)
    result = run_command(*DOCTOR, "--require", "nvenc", env={"LD_LIBRARY_PATH": str(tmp_path)})
    assert result.returncode == 1
    assert "NVIDIA_DRIVER_CAPABILITIES=compute,utility,video" in result.stdout


def test_cpu_tensors_are_rejected(loaded_driver):
    with pytest.raises(EngineError, match="these are on cpu"):
        vcllm_comm.compress(get_gradient(), backend="nvenc")


@pytest.mark.parametrize(
    ("has_encoder", "expected_backend", "expected_message"),
    [(True, "nvenc", "because it works"), (False, "software", "has no NVENC")],
)
def test_auto_logs_its_gpu_backend_once(
    cuda, gpu_device, caplog, has_encoder, expected_backend, expected_message
):
    cuda.driver.controls.has_encoder = has_encoder
    select.close_codecs()  # Clears the record of messages that earlier tests logged.
    with caplog.at_level(logging.INFO, "vcllm_comm"):
        for _ in range(2):
            assert select.select_codec("auto", "h264", gpu_device, 2).backend == expected_backend
    (record,) = caplog.records
    assert expected_message in record.message


def test_auto_selects_quant_on_gpu_without_nvenc(cuda, gpu_device, caplog):
    cuda.driver.controls.has_encoder = False
    assert select.select_codec("auto", "auto", gpu_device, 2).name == "quant"
    assert "has no NVENC" in caplog.text


def train_with_nvenc_on_rank_0(driver_directory):
    driver = Driver(driver_directory)
    TorchCuda(driver, pytest.MonkeyPatch())
    backend = "software" if torch.distributed.get_rank() else "nvenc"
    with pytest.raises(
        vcllm_comm.ConfigError, match=r"share no codec \(rank 0: hevc; rank 1: h264 or quant"
    ):
        create_hooked_model(create_mlp(), backend=backend)
    select.close_codecs()
    driver.reset()

    model, state = create_hooked_model(create_mlp(), codec="h264", backend=backend)
    losses = train_steps(model, range(12))
    assert losses[-1] < losses[0]
    assert driver.violations == []
    assert driver.controls.encoders_initialised == (backend == "nvenc")
    assert state.stats().compression_ratio > 8
    return flatten_tensors(model.parameters())


def test_ranks_with_and_without_nvenc_train_together(driver_directory):
    assert all_equal(run_ranks(train_with_nvenc_on_rank_0, 2, driver_directory))
