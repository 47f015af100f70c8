"""The contract that every video engine must satisfy."""

import ctypes
import io
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from unittest import mock

import pytest
import torch

from helpers import CPU, compute_snr_db, random_tensor, skip_without_nvenc
from vcllm_comm import PacketError
from vcllm_comm.codec.engines.video.nvenc import NvencEngine

QP = 26


def create_software_engine(codec, thread_count=None):
    """Imports lazily, so that a GPU machine without PyAV can collect this file."""
    from vcllm_comm.codec.engines.video.software import SoftwareEngine

    return SoftwareEngine(codec, CPU, thread_count)


@pytest.fixture(params=["h264", "hevc"])
def codec(request):
    return request.param


@pytest.fixture(params=["software", "stand-in", pytest.param("gpu", marks=pytest.mark.gpu)])
def engine(request, codec):
    if request.param == "stand-in":
        request.getfixturevalue("cuda")
    elif request.param == "gpu":
        skip_without_nvenc()
    device = torch.device("cuda", 0) if request.param == "gpu" else CPU
    instance = (
        create_software_engine(codec) if request.param == "software" else NvencEngine(codec, device)
    )
    with closing(instance):
        yield instance


def create_random_frames(engine, count, seed=0):
    samples = random_tensor(count, *engine.frame_shape, seed=seed) * 24 + 128
    samples[:, 96:] = 128  # Faster to encode, and detects a vertically flipped frame.
    return samples.round().clamp(0, 255).to(engine.device, torch.uint8)


def compute_snr(sent, received):
    return compute_snr_db(sent.float() - 128, received.float() - 128)


def test_frames_round_trip_in_order(engine):
    frames = create_random_frames(engine, 3)
    pictures = engine.encode(frames, QP)
    decoded = engine.decode(pictures, engine.frame_shape)
    assert (decoded.shape, decoded.dtype, decoded.device) == (
        frames.shape,
        torch.uint8,
        frames.device,
    )
    assert all(compute_snr(*pair) > 12 for pair in zip(frames, decoded, strict=True))
    assert all(len(picture) < 96 * engine.frame_shape[1] / 2 for picture in pictures)


def test_lower_qp_raises_size_and_snr(engine):
    frames = create_random_frames(engine, 1)
    coarse, fine = engine.encode(frames, QP), engine.encode(frames, QP - 12)
    assert len(fine[0]) > 1.4 * len(coarse[0])
    snrs = [
        compute_snr(frames, engine.decode(pictures, engine.frame_shape))
        for pictures in (coarse, fine)
    ]
    assert snrs[1] > snrs[0] + 6


@pytest.mark.parametrize("qp", [5, QP])
def test_reconstruct_matches_decode(engine, qp):
    for seed in range(2):
        pictures = engine.encode(create_random_frames(engine, 3, seed), qp)
        assert torch.equal(
            engine.reconstruct(pictures), engine.decode(pictures, engine.frame_shape)
        )


def test_x264_reconstructs_without_decoding():
    engine = create_software_engine("h264")
    frames = create_random_frames(engine, 2)
    with mock.patch.object(engine, "decode", side_effect=AssertionError):
        assert compute_snr(frames, engine.reconstruct(engine.encode(frames, QP))) > 12


def test_pictures_decode_independently(engine):
    pictures = engine.encode(create_random_frames(engine, 2), QP)
    batch_frames = engine.decode(pictures, engine.frame_shape)
    engine.close()
    assert torch.equal(engine.decode(pictures[1:], engine.frame_shape)[0], batch_frames[1])


def test_results_outlive_later_calls_and_the_engine(engine):
    first, second = engine.encode(create_random_frames(engine, 2), QP)
    decoded = engine.decode([first], engine.frame_shape)
    snapshot = decoded.clone()
    engine.decode([second], engine.frame_shape)
    engine.close()
    assert torch.equal(decoded, snapshot)


def test_a_grey_frame_is_exact_and_has_no_banner(engine):
    engine.close()
    grey = torch.full((1, *engine.frame_shape), 128, dtype=torch.uint8, device=engine.device)
    pictures = engine.encode(grey, QP)
    assert len(pictures[0]) < 500
    assert torch.equal(engine.decode(pictures, engine.frame_shape), grey)


def test_engines_decode_identically(engine, codec):
    software = create_software_engine(codec)
    for writer in (engine, software):
        pictures = writer.encode(create_random_frames(writer, 1), QP)
        actual, expected = (
            decoder.decode(pictures, writer.frame_shape) for decoder in (engine, software)
        )
        assert torch.equal(actual.cpu(), expected)


def test_ffmpeg_packet_is_zero_padded():
    from vcllm_comm.codec.engines.video.software import create_padded_packet

    picture = b"\xff" * 1001
    packet = create_padded_packet(picture)
    assert ctypes.string_at(packet.buffer_ptr, len(picture) + 64) == picture + bytes(64)


def test_pictures_are_a_standard_stream(engine, codec):
    import av

    pictures = engine.encode(create_random_frames(engine, 2), QP)
    with av.open(io.BytesIO(b"".join(pictures)), format=codec) as video:
        lumas = [
            torch.tensor(frame.to_ndarray()[: frame.height]) for frame in video.decode(video=0)
        ]
    assert torch.equal(torch.stack(lumas), engine.decode(pictures, engine.frame_shape).cpu())


@pytest.mark.parametrize("picture", [b"", b"not a picture at all"])
def test_engine_recovers_from_unreadable_picture(engine, picture):
    frames = create_random_frames(engine, 1)
    with pytest.raises(PacketError):
        engine.decode([picture], engine.frame_shape)
    assert compute_snr(frames, engine.decode(engine.encode(frames, QP), engine.frame_shape)) > 12


def test_wrong_shapes_raise(engine):
    frames = create_random_frames(engine, 1)
    with pytest.raises(ValueError, match="uint8 frames of"):
        engine.encode(frames[:, :64], QP)
    with pytest.raises(PacketError):
        engine.decode(engine.encode(frames, QP), (256, 256))


def test_engine_is_thread_safe(engine):
    def run_round_trip(seed):
        frames = create_random_frames(engine, 1, seed)
        return compute_snr(frames, engine.decode(engine.encode(frames, QP), engine.frame_shape))

    with ThreadPoolExecutor(3) as pool:
        assert min(pool.map(run_round_trip, range(3))) > 12


@pytest.mark.parametrize("qp", [5, 13, 22, 26])
def test_software_results_do_not_depend_on_threads_or_history(codec, qp):
    """Rate control depends on picture sizes, so a resumed run matches only if they repeat."""
    serial, parallel = (create_software_engine(codec, thread_count) for thread_count in (1, 3))
    frames = create_random_frames(serial, 3)
    serial.encode(frames[:1], qp)
    first, second = serial.encode(frames, qp), parallel.encode(frames, qp)
    assert [*map(len, first)] == [*map(len, second)]
    shape = serial.frame_shape
    assert torch.equal(serial.decode(first, shape), parallel.decode(second, shape))
