"""The quant codec's entropy coder and rate control."""

import hashlib

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import triton_parity as parity
import vcllm_comm
from helpers import CPU, compute_snr_db, random_tensor
from vcllm_comm import kernels
from vcllm_comm.codec.engines.quant import lanes, rate_control, tables
from vcllm_comm.codec.engines.quant.codec import QuantCodec
from vcllm_comm.kernels import columns
from vcllm_comm.kernels.batch import Batch, NoiseShaping, TileOffsetCache


def run_round_trip(levels, size=None):
    """Returns the sender's levels after encoding, the receiver's levels, and the packet."""
    batch = Batch([(levels.shape,)], [size or 4 * levels.numel() + 1024], 0, CPU)
    source = TileOffsetCache([(0, 0, *levels.shape, levels.shape[1])]).get_offsets(
        [random_tensor(*levels.shape) + 9]
    )
    shaping = NoiseShaping(8.0, columns.MAX_SIDE + 1, True, False)
    analysis = kernels.get_kernels(CPU).analyse_tiles(batch, source, None, shaping)
    encoded = analysis.encoded
    encoded_lanes = lanes.Lanes.empty(batch)
    coder = lanes.load_entropy_coder(CPU)
    start = batch.host_tiles[0, columns.LEVEL_OFFSET]
    span = slice(start, start + levels.numel())
    packets = torch.empty(batch.size, dtype=torch.uint8)
    coder.scan_symbols(analysis, encoded_lanes, lanes.SIDE)
    coder.update_rate_control(
        analysis, encoded_lanes, rate_control.START, QuantCodec(CPU)._curve, 0.0
    )
    encoded.float_headers[0, columns.STEP] = 1
    analysis.prediction_residuals[span] = levels.flatten()
    analysis.tile_statistics[0, columns.GAIN] = 1
    analysis.tile_statistics[0, columns.ROUNDING] = 0
    coder.scan_symbols(analysis, encoded_lanes, lanes.LEVELS)
    coder.encode_lanes(analysis, encoded_lanes, with_levels=True)
    coder.write_packets(encoded, encoded_lanes, lanes.QUANT_ID, packets)
    received = coder.read_packets(batch, packets)[0]
    return encoded.symbols[span].view_as(levels), received.symbols[span].view_as(levels), packets


def create_random_levels(shape, scale):
    return (random_tensor(*shape) * scale).round().clamp(-32000, 32000).to(torch.int16)


def test_tables_match_released_format():
    assert (tables.FREQUENCIES.sum(1) == tables.SLOTS).all() and tables.FREQUENCIES.min() == 0
    digest = hashlib.sha256(tables.FREQUENCIES.astype("<u2").tobytes()).hexdigest()
    assert digest[:16] == "01a4c130fb5c8830"


@given(
    shape=st.sampled_from([(1, 2), (1, 5), (1, 127), (3, 683), (128, 128), (109, 367)]),
    scale=st.sampled_from([0, 0.2, 1, 9, 300, 1e5]),
    spike_stride=st.sampled_from([0, 3, 1000]),
    spike=st.sampled_from([-32000, -128, 127, 128, 32000]),
)
def test_levels_round_trip_exactly(shape, scale, spike_stride, spike):
    sent = create_random_levels(shape, scale)
    if spike_stride:
        sent.view(-1)[::spike_stride] = spike
    assert torch.equal(run_round_trip(sent)[1], sent)


@pytest.mark.parametrize("scale", [0.15, 0.3, 0.7, 2, 10, 35, 500])
def test_levels_cost_little_more_than_their_entropy(scale):
    sent = create_random_levels((512, 512), scale)
    probabilities = sent.unique(return_counts=True)[1] / sent.numel()
    bits = 8 * run_round_trip(sent)[2].nonzero().max() / sent.numel()
    assert 0 < bits + (probabilities * probabilities.log2()).sum() < 0.06


def test_overflowing_levels_are_zeroed_on_sender_and_receiver():
    sent = create_random_levels((128, 128), 9)
    sender_levels, received, _ = run_round_trip(sent, size=6000)
    assert torch.equal(sender_levels, received)
    assert torch.equal(received[:64], sent[:64]) and not received[64:].any()


@pytest.mark.parametrize("bits", [0.5, 2, 6])
@pytest.mark.parametrize(("count", "side"), [(1, 1024), (100, 96)])
def test_a_packet_is_nearly_full(bits, count, side):
    tensors = [parity.create_structured_tensor(side, side, seed) for seed in range(count)]
    data = parity.PacketBatch([tensors], bits).encode(parity.REFERENCE)[0]
    assert len(data) == bits * count * side**2 / 8
    assert 0.97 < data.nonzero().max() / len(data) < 1


@pytest.mark.parametrize("bits", [0.5, 1, 1.5, 2, 2.3, 3])
def test_equal_magnitudes_are_not_all_rounded_to_zero(bits):
    signs = random_tensor(300, 300).sign()
    decoded = vcllm_comm.decompress(vcllm_comm.compress(signs, bits, codec="quant"))
    assert compute_snr_db(signs, decoded) > 0.5 * bits


def test_a_packet_does_not_depend_on_the_others_in_its_batch():
    tensors = parity.create_edge_case_tensors(150, 200)
    batched = parity.PacketBatch([tensors[:2], tensors[2:]], 2).encode(parity.REFERENCE)[0]
    separate = [
        parity.PacketBatch([group], 2).encode(parity.REFERENCE)[0]
        for group in (tensors[:2], tensors[2:])
    ]
    assert torch.equal(batched, torch.cat(separate))


def test_quant_needs_no_video_backend():
    with pytest.raises(vcllm_comm.ConfigError, match="no video engine"):
        vcllm_comm.Config(codec="quant", backend="nvenc")
    data = vcllm_comm.compress(random_tensor(100, 100), codec="quant")
    assert compute_snr_db(random_tensor(100, 100), vcllm_comm.decompress(data, backend="nvenc")) > 9
