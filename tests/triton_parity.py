"""Compares the Triton kernels with the Numba ones, on a GPU or in Triton's interpreter."""

from collections.abc import Callable
from contextlib import nullcontext
from typing import NamedTuple

import numpy as np
import torch
from torch.nn import functional

from helpers import CPU, compute_real_gradients, compute_snr_db, random_tensor
from vcllm_comm import kernels
from vcllm_comm.codec import encoder as encoding
from vcllm_comm.codec import tiling
from vcllm_comm.codec.engines.quant.codec import QuantCodec
from vcllm_comm.exchange.plan import TensorSpec
from vcllm_comm.kernels import columns
from vcllm_comm.kernels.batch import Feedback, TileOffsetCache
from vcllm_comm.kernels.spans import Spans
from vcllm_comm.methods.every_step.gradient_scan import GradientScan


class Backend(NamedTuple):
    device: torch.device
    use_kernels: Callable = nullcontext
    """Returns a context manager in which `device` uses the kernels under test."""


REFERENCE = Backend(CPU)


def create_structured_tensor(row_count, width, seed=0):
    """Returns a rank-3 matrix plus noise, with rows and columns of varied magnitudes."""
    low_rank = random_tensor(row_count, 3, seed=seed + 1) @ random_tensor(3, width, seed=seed + 2)
    magnitudes = (
        random_tensor(row_count, 1, seed=seed + 3).exp() * random_tensor(width, seed=seed + 4).exp()
    )
    return (low_rank + 0.3 * random_tensor(row_count, width, seed=seed)) * magnitudes


def create_edge_case_tensors(row_count, width):
    """Returns tensors that each take a different branch. The last has a non-finite value."""
    sparse, spiky, non_finite = (
        create_structured_tensor(row_count, width, seed) for seed in (10, 20, 30)
    )
    sparse[::3], sparse[:, 1::4] = 0, 0
    spiky[1, 2] = 3e3
    non_finite[2, 1] = torch.inf
    constant, zeros = torch.full((row_count, width), 0.25), torch.zeros(row_count, width)
    return [create_structured_tensor(row_count, width), sparse, spiky, constant, zeros, non_finite]


class PacketBatch:
    """One batch, in which each list of tensors is a packet."""

    def __init__(self, groups, bits, noise_mode=encoding.RELATIVE):
        self.tensors = [tensor for group in groups for tensor in group]
        self.shapes = tuple(
            tuple(
                region.shape for tensor in group for region in tiling.split_into_tiles(tensor.shape)
            )
            for group in groups
        )
        self.settings = bits, noise_mode

    def encode(self, backend, residuals=None):
        """Returns the packets, the sender's decoded tensors, and its new residuals."""
        with backend.use_kernels(), encoding.use_codec_context(backend.device):
            encoder, batch = self._create_encoder(backend)
            decoded, tile_offsets = self._copy_to_device(backend, self.tensors)
            new_residuals, residual_offsets = (
                self._copy_to_device(backend, residuals) if residuals else ([], None)
            )
            feedback = Feedback(residual_offsets, 2.0, 0.5) if residuals else None
            packets, _ = encoder.encode(batch, tile_offsets, feedback, overwrite_source=True)
        return (
            packets.cpu(),
            [tensor.cpu() for tensor in decoded],
            [tensor.cpu() for tensor in new_residuals],
        )

    def decode(self, backend, packets, sender_count=1):
        """Returns the values and checksum errors. Several senders' copies are averaged."""
        with backend.use_kernels(), encoding.use_codec_context(backend.device):
            encoder, batch = self._create_encoder(backend, sender_count)
            values, tile_offsets = self._copy_to_device(backend, self.tensors)
            weights = torch.full((sender_count,), 1 / sender_count, device=backend.device)
            data = packets.repeat(sender_count).to(backend.device)
            target_scale = 0.25 * (sender_count > 1)
            checksum_errors = encoding.decode_packets(
                encoder.codec, batch, data, tile_offsets, target_scale, weights
            )
        return [tensor.cpu() for tensor in values], checksum_errors.cpu()

    def flush_residuals(self, backend, residuals):
        """Returns the updated tensors and residuals, the remainder flag, and each tile's RMS."""
        with backend.use_kernels(), encoding.use_codec_context(backend.device):
            encoder, batch = self._create_encoder(backend)
            device_kernels = kernels.get_kernels(backend.device)
            values, tile_offsets = self._copy_to_device(backend, self.tensors)
            new_residuals, residual_offsets = self._copy_to_device(backend, residuals)
            tile_statistics = device_kernels.measure_tiles(batch, tile_offsets)
            has_remainder = device_kernels.flush_residuals(
                batch, tile_offsets, Feedback(residual_offsets, 1.0, 1.0), encoder.shaping
            )
        rms_values = tile_statistics[:, columns.GRADIENT_RMS] / tile_statistics[:, columns.PRESCALE]
        return [tensor.cpu() for tensor in (*values, *new_residuals, has_remainder, rms_values)]

    def _create_encoder(self, backend, copy_count=1):
        encoder = encoding.Encoder(QuantCodec(backend.device), *self.settings)
        shapes = self.shapes * copy_count
        return encoder, encoder.get_batch(shapes, tuple(map(encoder.compute_packet_size, shapes)))

    def _copy_to_device(self, backend, tensors):
        copies = [tensor.to(backend.device, copy=True) for tensor in tensors]
        tiles = [
            region.to_tile_spec(i)
            for i, copy in enumerate(copies)
            for region in tiling.split_into_tiles(copy.shape)
        ]
        return copies, TileOffsetCache(tiles).get_offsets(copies)


def assert_identical(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


def create_residuals(packets, dtype=torch.float32):
    """Returns noise of 1% of each value's magnitude, which makes constant tensors non-constant."""
    magnitudes = (tensor.float().nan_to_num(0, 0, 0).abs() for tensor in packets.tensors)
    return [
        (0.01 * magnitude * random_tensor(*magnitude.shape, seed=9)).to(dtype)
        for magnitude in magnitudes
    ]


def check_encoding(backend, packets, residuals=None, tolerance_db=0.5):
    """The packets decode on a CPU to the sender's own decoding, with an SNR near the CPU's."""
    data, sender_decoded, new_residuals = packets.encode(backend, residuals)
    decoded, checksum_errors = packets.decode(REFERENCE, data)
    assert not checksum_errors.any()
    assert_identical(sender_decoded, decoded)
    _, reference_decoded, _ = packets.encode(REFERENCE, residuals)
    snr_differences = []
    for index, (sent, actual, reference) in enumerate(
        zip(packets.tensors, sender_decoded, reference_decoded, strict=True)
    ):
        assert_identical(actual.isnan(), reference.isnan())
        if sent.isfinite().all():
            assert not actual[(sent == 0).all(-1)].any()
            if not torch.equal(sent, reference):
                snr_differences.append(
                    compute_snr_db(sent, actual) - compute_snr_db(sent, reference)
                )
            if residuals:
                expected_residual = residuals[index].float() + (sent.float() - actual.float()) / 2
                tolerance = 4 * torch.finfo(sent.dtype).eps * sent.float().abs().max().item()
                torch.testing.assert_close(
                    new_residuals[index].float(), expected_residual, rtol=0.01, atol=tolerance
                )
    assert sum(snr_differences) / len(snr_differences) > -tolerance_db, snr_differences
    return data


def check_stale_residuals(backend, row_count, width, bits):
    """Lines with a tiny gradient drop their residual, and all-zero lines keep theirs."""
    tensor, residual = (
        random_tensor(row_count, width),
        0.1 * random_tensor(row_count, width, seed=1),
    )
    row_scales, column_scales = torch.ones(row_count, 1), torch.ones(width)
    row_scales[::3], column_scales[1::4] = 1e-6, 1e-6
    row_scales[1], column_scales[2] = 0, 0
    scales = row_scales * column_scales
    tensor = tensor * scales
    is_tiny = (scales > 0) & (scales < 1)
    is_zero = scales == 0
    _, (decoded,), (new_residual,) = PacketBatch([[tensor]], bits).encode(backend, [residual])
    assert compute_snr_db(tensor[is_tiny], decoded[is_tiny]) > 6
    assert new_residual[is_tiny].abs().max() < 1e-5
    assert not decoded[is_zero].any()
    keeps_residual = is_zero & (row_scales != 1e-6) & (column_scales != 1e-6)
    assert_identical(new_residual[keeps_residual], residual[keeps_residual])


def check_residual_clipping(backend, row_count, width, bits):
    """A large residual is clipped, and tiny columns keep their precision, as on a CPU."""
    tiny_columns = random_tensor(row_count, width) * torch.tensor([1, 1e-10]).repeat(width // 2)
    tensors = [
        random_tensor(row_count, width, seed=1),
        tiny_columns,
        random_tensor(3 * row_count, 2) * random_tensor(3 * row_count, 1).exp(),
    ]
    residuals = [
        6 * random_tensor(row_count, width, seed=2),
        0 * tiny_columns,
        0.3 * random_tensor(3 * row_count, 2, seed=3),
    ]
    packets = PacketBatch([tensors], bits)
    (_, actual, actual_residuals), (_, expected, expected_residuals) = (
        packets.encode(current, residuals) for current in (backend, REFERENCE)
    )
    assert actual_residuals[0].norm() < 0.2 * residuals[0].norm()
    assert compute_snr_db(tiny_columns[:, 1::2], actual[1][:, 1::2]) > 3 * bits
    for index in (0, 2):
        totals = [
            decoded[index] / 2 + new_residuals[index]
            for decoded, new_residuals in (
                (actual, actual_residuals),
                (expected, expected_residuals),
            )
        ]
        assert (
            compute_snr_db(*totals) > 80
            and compute_snr_db(actual[index], expected[index]) > 2 * bits
        )


def check_spans(backend):
    for width, dtype in ((4104, torch.float32), (61, torch.bfloat16), (40, torch.float64)):
        tensors = [random_tensor(9, width, seed=seed).to(backend.device, dtype) for seed in (0, 1)]
        expected = [tensors[0][2:7, 8:], tensors[1]]
        table = [(0, 5, width - 8), (5 * width, 9, width)]
        offset_cache = TileOffsetCache(
            [(0, 2 * width + 8, 5, width - 8, width), (1, 0, 9, width, width)]
        )
        buffer = tensors[0].new_zeros(14 * width)
        copies = [*map(torch.zeros_like, tensors)]
        with backend.use_kernels():
            for operands, to_buffer in ((tensors, True), (copies, False)):
                spans = Spans(table, backend.device)
                kernels.get_kernels(backend.device).copy_spans(
                    spans, offset_cache.get_offsets(operands), buffer, to_buffer
                )
        assert_identical(
            buffer, torch.cat([expected[0].flatten(), buffer.new_zeros(40), expected[1].flatten()])
        )
        assert_identical([copies[0][2:7, 8:], copies[1]], expected)
        assert copies[0].count_nonzero() == expected[0].numel()


def check_gradient_scan(backend):
    """Scans two tensors. The second is split into runs that start inside bitmap words."""
    for dtype in (torch.float32, torch.bfloat16):
        first, second = random_tensor(3, 40, 45), random_tensor(67, 131, seed=1)
        first[random_tensor(3, 40, 45, seed=2) > 0.5] = 0
        first[1, 3] = 0
        second[:, 7] = 0
        second[5, 8:11] = 0
        second[0, :3] = torch.tensor([torch.inf, -torch.inf, torch.nan])
        tensors = {"first": first.to(dtype), "second": second.to(dtype)}
        results = []
        for current in (backend, REFERENCE):
            device_tensors = {
                name: tensor.to(current.device, copy=True) for name, tensor in tensors.items()
            }
            with current.use_kernels(), encoding.use_codec_context(current.device):
                scan = GradientScan(current.device)
                scan.add_specs(TensorSpec.from_tensor(*item) for item in tensors.items())
                rows = torch.zeros(3, 3000, dtype=dtype, device=current.device)
                rows[:, :2926] = functional.pad(device_tensors["second"].flatten(), (0, 1)).view(
                    3, -1
                )
                scan.scan_tensors({"first": device_tensors["first"]}, True)
                scan.scan_tensors({"second": rows[:, :2926]}, True)
                unmasked, non_finite_count = (tensor.cpu() for tensor in scan.count_zeros())
                mask = np.zeros(scan.get_bitmap_size("second"), np.uint8)
                mask[82:84] = 0x80, 0x01  # Two of the three isolated zeros.
                scan.set_masks({"first": scan.get_nonzero_bitmap("first"), "second": mask}, ())
                masked = scan.count_zeros()[0].cpu()
                ((indices, values),) = scan.merge_non_finite_entries(
                    scan.pop_non_finite_entries(int(non_finite_count[0]))
                ).values()
            bits = np.unpackbits(
                scan.get_nonzero_bitmap("first"), count=first.numel(), bitorder="little"
            )
            assert (bits == (first != 0).flatten().numpy()).all()
            assert [*indices] == [0, 1, 2] and not rows[0, :3].any() and rows[0, 3]
            assert_identical(torch.from_numpy(values), second[0, :3])
            results.append([unmasked.tolist(), masked.tolist()])
        isolated_zero_count = int((first == 0).sum()) - 45
        assert results == 2 * [
            [[[isolated_zero_count, 0, 1], [3, 0, 1]], [[isolated_zero_count, 1, 1], [1, 0, 1]]]
        ]


def check_line_flags(backend):
    """Uses sparse tensors whose rows start inside words, span several strips, or end early."""
    shapes = [(300, 70), (5, 40, 45), (4099,), (700, 3), (1, 100), (130, 64)]
    tensors = {str(shape): (random_tensor(*shape) > 2.2).float() for shape in shapes}
    flags = []
    for current in (backend, REFERENCE):
        with current.use_kernels(), encoding.use_codec_context(current.device):
            scan = GradientScan(current.device)
            scan.add_specs(TensorSpec.from_tensor(*item) for item in tensors.items())
            scan.scan_tensors(
                {name: tensor.to(current.device) for name, tensor in tensors.items()}, True
            )
            flags.append([scan.count_zeros()[0].cpu(), scan._bitmaps.line_flags.cpu()])
    assert_identical(*flags)
    assert 0.2 < flags[0][1].float().mean() < 0.8


def check_steep_spectra(backend):
    """Uses real gradients, whose prediction leaves only 1e-5 of the energy."""
    names = "blocks.1.query_key_value.weight", "blocks.2.mlp.1.weight", "head.weight"
    packets = PacketBatch([[compute_real_gradients()[name] for name in names]], 4, encoding.EVEN)
    prediction_residual_rms = []
    for current in (backend, REFERENCE):
        with current.use_kernels(), encoding.use_codec_context(current.device):
            encoder, batch = packets._create_encoder(current)
            _tensors, tile_offsets = packets._copy_to_device(current, packets.tensors)
            analysis = kernels.get_kernels(current.device).analyse_tiles(
                batch, tile_offsets, None, encoder.shaping
            )
            prediction_residual_rms.append(
                analysis.tile_statistics[:, columns.PREDICTION_RESIDUAL_RMS].cpu()
            )
    assert (prediction_residual_rms[1] < 0.005).all() and (
        prediction_residual_rms[0] < 1.12 * prediction_residual_rms[1]
    ).all()


def check_thinning(backend):
    signs = random_tensor(64, 40).sign()
    packets = PacketBatch([[signs]], 1)
    data, (decoded,), _ = packets.encode(backend)
    assert_identical([decoded], packets.decode(REFERENCE, data)[0])
    assert 0.02 < decoded.count_nonzero() / signs.numel() < 0.3 and (decoded * signs >= 0).all()


def check_decoding(backend, packets, sender_count=1):
    data = packets.encode(REFERENCE)[0]
    values, checksum_errors = packets.decode(backend, data, sender_count)
    assert not checksum_errors.any()
    assert_identical(values, packets.decode(REFERENCE, data, sender_count)[0])


def check_nibbles(backend):
    magnitudes = torch.tensor([0, 1e-38, 1e-20, 1, 1e20, 2e37]).repeat(23)[:, None]
    values = (
        (random_tensor(len(magnitudes), columns.NIBBLE_BLOCK) * magnitudes).bfloat16().flatten()
    )
    expected = kernels.get_kernels(CPU).unpack_nibbles(
        kernels.get_kernels(CPU).pack_nibbles(values)
    )
    with backend.use_kernels():
        device_kernels = kernels.get_kernels(backend.device)
        packed = device_kernels.pack_nibbles(values.to(backend.device))
        unpacked = device_kernels.unpack_nibbles(packed)
        assert torch.equal(device_kernels.pack_nibbles(unpacked), packed)
    # The two back ends may round a value that lies between levels differently.
    assert (unpacked.cpu() == expected).float().mean() > 0.98
    blocks = [tensor.cpu().double().view(len(magnitudes), -1) for tensor in (values, unpacked)]
    max_errors = (blocks[0] - blocks[1]).abs().amax(1)
    assert (max_errors <= blocks[0].abs().amax(1) * 1.04 / 14 + 1e-36).all() and not max_errors[0]


def check_residual_flush(backend, packets):
    residuals = create_residuals(packets)
    actual, expected = (
        packets.flush_residuals(backend, residuals),
        packets.flush_residuals(REFERENCE, residuals),
    )
    torch.testing.assert_close(actual, expected, equal_nan=True)
