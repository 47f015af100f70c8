import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from helpers import CODECS, compute_real_gradients, compute_snr_db, parametrize_codec, random_tensor
from support import packets
from vcllm_comm import ConfigError, compress, decompress
from vcllm_comm.codec import tiling
from vcllm_comm.codec.format import packet

DTYPES = [torch.float32, torch.bfloat16, torch.float16]


def run_round_trip(tensor, bits=3.0, codec="auto"):
    result = decompress(compress(tensor, bits, codec=codec))
    assert not result.is_inference()
    assert (result.shape, result.dtype) == (tensor.shape, tensor.dtype)
    return result


@pytest.mark.parametrize(
    ("codec", "bits"),
    [
        *(("h264", bits) for bits in (0.5, 1, 1.37, 2, 3, 4, 5, 8)),
        ("hevc", 1),
        ("hevc", 4),
        *(("quant", bits) for bits in (0.5, 1, 2, 3.3, 6, 8)),
    ],
)
def test_real_gradients_compress_to_just_under_the_rate(codec, bits):
    for name, gradient in compute_real_gradients().items():
        rate = 8 * len(compress(gradient, bits, codec=codec)) / gradient.numel()
        assert rate <= bits, name
        # Rows of zeros need no bits, and headers take most of a packet of up to 512 bytes.
        if name != "token_embedding.weight" and bits * gradient.numel() > 8 * 512:
            assert rate >= 0.95 * bits, name


@parametrize_codec
def test_snr_rises_with_each_bit(codec):
    """Theory gives 6 dB per bit. Above 4 bits, video gains less, since its samples have 8 bits."""
    gradient = compute_real_gradients()["blocks.1.mlp.1.weight"]
    rates = torch.tensor([2, 3, 4, 6, 8])
    snrs = torch.tensor(
        [compute_snr_db(gradient, run_round_trip(gradient, bits, codec)) for bits in rates.tolist()]
    )
    gains = snrs.diff() / rates.diff()
    assert (
        snrs[0] > 50 and snrs[0] - compute_snr_db(gradient, run_round_trip(gradient, 1, codec)) > 5
    )
    assert (gains[:2] > 5.5).all() and (gains > (5.5 if codec == "quant" else 3)).all()


@parametrize_codec
def test_prediction_finds_low_rank(codec):
    matrix = random_tensor(300, 6) @ random_tensor(6, 200, seed=1) + 0.02 * random_tensor(
        300, 200, seed=2
    )
    assert compute_snr_db(matrix, run_round_trip(matrix, 2, codec)) > 48


@given(
    shape=st.lists(st.sampled_from([1, 2, 3, 7, 31, 64, 257, 4099]), max_size=4).filter(
        lambda shape: math.prod(shape) < 300_000
    ),
    dtype=st.sampled_from(DTYPES),
    codec=st.sampled_from(CODECS),
    data=st.data(),
)
def test_any_shape_stride_and_dtype_round_trips(shape, dtype, codec, data):
    order = data.draw(st.permutations(range(len(shape))))
    tensor = random_tensor(*shape, 2).to(dtype)[..., 1].permute(order)
    assert compute_snr_db(tensor, run_round_trip(tensor, codec=codec)) > 12
    assert torch.equal(
        run_round_trip(tensor, codec=codec), run_round_trip(tensor.contiguous(), codec=codec)
    )


@given(st.lists(st.integers(0, 90), max_size=3), st.integers(64, 5000))
def test_tiles_cover_each_value_once(shape, tile_values):
    regions = tiling.split_into_tiles(shape, tile_values)
    visits = torch.zeros(shape)
    for region in regions:
        region.get_view(visits).add_(1)
    assert (visits == 1).all()
    shapes = [region.shape for region in regions]
    assert (
        tiling.lay_out_tiles(shapes, math.prod(shape), tiling.choose_matrix_width(shape)) == regions
    )


@parametrize_codec
def test_multi_part_tensor_round_trips(codec, monkeypatch):
    monkeypatch.setattr(packet, "MAX_PART_VALUES", 1 << 21)
    tensor = random_tensor(1100, 2050)
    data = compress(tensor, 2, codec=codec)
    assert [len(part.shapes) for part in packets.parse_packet(data).values.parts] == [2, 2]
    assert 8 * len(data) / tensor.numel() == pytest.approx(2, rel=0.05)
    assert compute_snr_db(tensor, decompress(data)) > 9


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    "tensor",
    [
        torch.zeros(300, 300),
        torch.full((5003,), -0.1234),
        torch.full((80, 80), math.inf),
        torch.empty(0),
        torch.empty(3, 0, 5000),
        torch.tensor(2.5),
        random_tensor(4095),
        random_tensor(1, 1, 1),
    ],
    ids=lambda tensor: str(tuple(tensor.shape)),
)
def test_zeros_constants_empty_and_tiny_tensors_are_exact(tensor, dtype):
    assert torch.equal(run_round_trip(tensor.to(dtype), 0.5), tensor.to(dtype))


def test_constant_tensor_takes_few_bytes():
    assert len(compress(torch.ones(1000, 1000))) < 64


@parametrize_codec
def test_rows_and_columns_of_zeros_stay_zero(codec):
    tensor = random_tensor(200, 100)
    tensor[::3], tensor[:, 5] = 0, 0
    result = run_round_trip(tensor, codec=codec)
    assert not result[::3].any() and not result[:, 5].any()
    assert compute_snr_db(tensor, result) > 20


@pytest.mark.parametrize("dtype", DTYPES)
def test_non_finite_values_are_preserved_without_affecting_others(dtype):
    tensor = random_tensor(100, 100).to(dtype)
    tensor[3, 4], tensor[50, 0], tensor[99, 99] = math.nan, math.inf, -math.inf
    result = run_round_trip(tensor)
    for predicate in (torch.isnan, torch.isposinf, torch.isneginf):
        assert torch.equal(predicate(result), predicate(tensor))
    assert compute_snr_db(tensor[tensor.isfinite()], result[tensor.isfinite()]) > 12
    assert run_round_trip(torch.full_like(tensor, math.nan)).isnan().all()


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("end", ["max", "tiny"])
@parametrize_codec
def test_extreme_magnitudes_round_trip(dtype, end, codec):
    tensor = (random_tensor(100, 100).clamp(-1, 1) * getattr(torch.finfo(dtype), end)).to(dtype)
    result = run_round_trip(tensor, codec=codec)
    assert result.isfinite().all()
    assert compute_snr_db(tensor, result) > 12


@parametrize_codec
def test_outliers_do_not_degrade_other_values(codec):
    tensor = random_tensor(400, 400)
    spikes = random_tensor(400, 400, seed=1) > 3.2
    tensor[spikes] = 40
    result = run_round_trip(tensor, codec=codec)
    assert compute_snr_db(tensor[~spikes], result[~spikes]) > 12
    assert (result[spikes] - 40).abs().max() < 2


@pytest.mark.parametrize("background", [0.0, 1e-3])
@parametrize_codec
def test_single_large_outlier_round_trips(background, codec):
    tensor = background * random_tensor(100, 100)
    tensor[7, 9] = 1e6
    assert compute_snr_db(tensor, run_round_trip(tensor, codec=codec)) > 30


def test_global_torch_state_is_ignored_and_unchanged():
    tensor = compute_real_gradients()["head.weight"].clone().requires_grad_()
    expected = run_round_trip(tensor)
    random_state = torch.get_rng_state()
    torch.set_default_dtype(torch.float64)
    try:
        with torch.autocast("cpu"):
            assert torch.equal(run_round_trip(tensor), expected)
    finally:
        torch.set_default_dtype(torch.float32)
    assert torch.equal(torch.get_rng_state(), random_state)
    assert torch.equal(tensor, compute_real_gradients()["head.weight"])


def test_decoding_ignores_threads_and_matmul_precision():
    data = compress(random_tensor(600, 40) @ random_tensor(40, 600, seed=1))
    expected = decompress(data)
    torch.set_num_threads(4)
    torch.set_float32_matmul_precision("medium")
    try:
        assert torch.equal(decompress(data), expected)
    finally:
        torch.set_num_threads(1)
        torch.set_float32_matmul_precision("highest")


@pytest.mark.parametrize(
    ("tensor", "message"),
    [
        (torch.ones(3, dtype=torch.float64), "Cast it"),
        (torch.ones(3, dtype=torch.int32), "Cast it"),
        (torch.ones(3).to_sparse(), "dense"),
        (torch.ones(3, device="meta"), "CPU or CUDA"),
        ([1.0], "must be a torch.Tensor"),
    ],
)
def test_unsupported_tensors_raise_type_error(tensor, message):
    with pytest.raises(TypeError, match=message):
        compress(tensor)


def test_invalid_bits_raises_config_error():
    with pytest.raises(ConfigError, match="bits"):
        compress(torch.ones(3), bits=16)
