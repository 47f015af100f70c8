"""Codec tests that need a GPU. tests/codec/test_engines.py also runs the engines on one."""

import pytest
import torch

import triton_parity as parity
import vcllm_comm
from helpers import compute_real_gradients, compute_snr_db, random_tensor
from vcllm_comm.codec import encoder
from vcllm_comm.codec.engines.select import select_codec

pytestmark = pytest.mark.gpu

GPU = parity.Backend(torch.device("cuda", 0))


@pytest.mark.parametrize("shape", [(1032, 2056), (333, 257)], ids=["vectors", "odd"])
@pytest.mark.parametrize("bits", [0.5, 2, 8])
def test_gpu_kernels_match_cpu(shape, bits):
    tensors = parity.create_edge_case_tensors(*shape)
    packets = parity.PacketBatch([tensors[:2], tensors[2:]], bits)
    parity.check_encoding(GPU, packets, parity.create_residuals(packets))
    parity.check_decoding(GPU, packets)
    parity.check_decoding(GPU, parity.PacketBatch([tensors], bits), sender_count=3)
    parity.check_residual_flush(GPU, packets)
    parity.check_stale_residuals(GPU, 264, 520, 4)
    parity.check_residual_clipping(GPU, 264, 520, 4)


def test_gradient_scan_and_thinning_match_cpu():
    parity.check_gradient_scan(GPU)
    parity.check_line_flags(GPU)
    parity.check_thinning(GPU)


def test_spans_are_packed_and_unpacked():
    parity.check_spans(GPU)


def test_int4_residual_packing_matches_cpu():
    parity.check_nibbles(GPU)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_matches_cpu(dtype):
    packets = parity.PacketBatch(
        [[tensor.to(dtype) for tensor in parity.create_edge_case_tensors(264, 520)]], 2
    )
    parity.check_encoding(GPU, packets, parity.create_residuals(packets, torch.bfloat16))
    parity.check_decoding(GPU, packets, sender_count=2)


@pytest.mark.parametrize("noise_mode", [encoder.EVEN, encoder.RELATIVE, encoder.CENTRED])
@pytest.mark.parametrize("bits", [1, 2, 4])
def test_snr_on_real_gradients_matches_cpu(noise_mode, bits):
    tensors = [tensor for tensor in compute_real_gradients().values() if tensor.numel() >= 4096]
    parity.check_encoding(GPU, parity.PacketBatch([tensors], bits, noise_mode))


@pytest.mark.parametrize("scale", [1e-30, 1e30])
def test_encoding_handles_extreme_fp32_magnitudes(scale):
    packets = parity.PacketBatch([[parity.create_structured_tensor(264, 520) * scale]], 2)
    parity.check_encoding(GPU, packets, parity.create_residuals(packets))


def test_packets_and_residuals_are_deterministic():
    packets = parity.PacketBatch([parity.create_edge_case_tensors(2048, 2048)[:3]], 2)
    residuals = parity.create_residuals(packets)
    parity.assert_identical(packets.encode(GPU, residuals), packets.encode(GPU, residuals))


def test_a_large_packet_is_nearly_full():
    data = parity.PacketBatch(
        [[parity.create_structured_tensor(4096, 4096), random_tensor(2048, 4096)]], 2
    ).encode(GPU)[0]
    assert 0.98 < data.nonzero().max() / len(data) < 1


def test_corrupt_packets_decode_safely_and_are_detected():
    packets = parity.PacketBatch([parity.create_edge_case_tensors(333, 257)], 2)
    valid_data = packets.encode(GPU)[0]
    generator = torch.Generator().manual_seed(0)
    for probability in torch.logspace(-4, 0, 100):
        flips = torch.randint(1, 256, valid_data.shape, generator=generator, dtype=torch.uint8)
        is_corrupted = torch.rand(valid_data.shape, generator=generator) < probability
        is_corrupted[12] = True
        assert packets.decode(GPU, valid_data ^ flips * is_corrupted)[1].any()
    assert not packets.decode(GPU, valid_data)[1].any()


@pytest.mark.parametrize("bits", [0.5, 2, 4, 8])
def test_gpu_meets_target_rate_and_decodes_like_cpu(engine, bits):
    gradient = compute_real_gradients()["blocks.0.mlp.1.weight"].cuda()
    data = vcllm_comm.compress(gradient, bits, **engine)
    assert 8 * len(data) / gradient.numel() == pytest.approx(bits, rel=0.06)
    decoded = vcllm_comm.decompress(data, device="cuda", backend=engine["backend"])
    assert compute_snr_db(gradient, decoded) > 4 * bits
    if engine["codec"] != "quant":
        pytest.importorskip("av")
    assert torch.equal(decoded.cpu(), vcllm_comm.decompress(data))


@pytest.mark.parametrize("codec", ["h264", "hevc"])
def test_nvdec_reads_software_packets_even_without_nvenc(codec):
    pytest.importorskip("av")
    pytest.importorskip("PyNvVideoCodec")
    data = vcllm_comm.compress(parity.create_structured_tensor(1500, 1024), codec=codec)
    decoded = vcllm_comm.decompress(data, device="cuda", backend="nvenc")
    assert torch.equal(decoded.cpu(), vcllm_comm.decompress(data))


def test_a_video_engine_waits_for_a_slow_side_stream(engine):
    if engine["codec"] == "quant":
        pytest.skip("quant runs on the caller's stream")
    video = select_codec(engine["backend"], engine["codec"], GPU.device, 2).engine
    frames = torch.zeros(1, *video.frame_shape, dtype=torch.uint8, device="cuda")
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(500_000_000)
        frames.fill_(128)
        pictures = video.encode(frames, 26)
    assert (video.decode(pictures, video.frame_shape) == 128).all()
