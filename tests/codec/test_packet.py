import hashlib
import json
import random
from dataclasses import replace

import pytest
import torch

from helpers import CPU, FIXTURES
from support import packets, usage
from vcllm_comm import PacketError, compress, decompress
from vcllm_comm.codec.engines.select import close_codecs
from vcllm_comm.codec.engines.video.software import SoftwareEngine
from vcllm_comm.codec.format import packet
from vcllm_comm.codec.format.packet import append_checksum

EXPECTED = {
    f"{version}/{name}": expected
    for version in ("v1", "v2", "v3")
    for name, expected in json.loads(
        (FIXTURES / f"packets-{version}/expected.json").read_text()
    ).items()
}


def read_fixture(name):
    return (FIXTURES / f"packets-{name}.vclm").read_bytes()


@pytest.mark.parametrize("name", EXPECTED)
def test_stored_packets_decode_to_the_same_bits(name):
    """The fixtures are released formats, and must never be regenerated."""
    tensor = decompress(read_fixture(name))
    # NaN has many bit patterns.
    data = tensor.float().nan_to_num(1234.5).numpy().tobytes()
    actual = [str(tensor.dtype), list(tensor.shape), hashlib.sha256(data).hexdigest()]
    assert actual == EXPECTED[name]


@pytest.mark.parametrize("name", ["v1/h264", "v3/quant"])
def test_every_truncation_and_corrupted_byte_raises(name):
    data = read_fixture(name)
    for position in range(len(data)):
        corrupted = bytearray(data)
        corrupted[position] ^= 1 << position % 8
        for invalid in (data[:position], corrupted):
            with pytest.raises(PacketError):
                decompress(invalid)
    assert issubclass(PacketError, ValueError)


@pytest.mark.parametrize("name", EXPECTED)
def test_corruption_with_valid_checksum_raises_only_packet_error(name):
    body = read_fixture(name)[:-4]
    generator = random.Random(0)
    rejected_count = 0
    for _ in range(300):
        mutated = bytearray(body)
        # Mostly in the headers, where sizes are declared.
        position = generator.randrange(4, generator.choice([min(40, len(body)), len(body)]))
        mutated[position : position + generator.randrange(3)] = generator.randbytes(
            generator.randrange(3)
        )
        try:
            assert (
                decompress(append_checksum(bytes(mutated)), max_values=100_000).numel() <= 100_000
            )
        except PacketError:
            rejected_count += 1
    assert rejected_count > 100


def test_newer_format_error_suggests_upgrade():
    body = bytearray(read_fixture("v1/h264")[:-4])
    body[4] = packet.VERSION + 1
    with pytest.raises(PacketError, match=rf"format {body[4]}.*Upgrade"):
        decompress(append_checksum(bytes(body)))


def test_max_values_limits_allocation():
    data = compress(torch.zeros(2000, 2000))
    with pytest.raises(PacketError, match="4,000,000 values, over the limit"):
        decompress(data, max_values=1_000_000)


def test_non_packet_input_is_rejected():
    with pytest.raises(PacketError, match="not a vcllm-comm packet"):
        decompress(b"PK\x03\x04 some other kind of file")
    with pytest.raises(PacketError, match="tiles from a gradient exchange"):
        decompress(append_checksum(packet.MAGIC + bytes([2, 0, 0, 1, 2, 2])))
    with pytest.raises(TypeError, match="bytes from compress"):
        decompress("text")


@pytest.mark.parametrize("name", ["v3/h264", "v3/quant"])
def test_corruption_with_both_checksums_valid_is_rejected_or_harmless(name):
    """The fingerprint is the last check, and the kernels accept any bytes without crashing."""
    data = read_fixture(name)
    generator = random.Random(0)
    rejected_count = 0
    (part,) = packets.parse_packet(data).values.parts
    expected = decompress(data)
    for _ in range(300):
        wire = bytearray(part.data)
        wire[generator.randrange(4, generator.choice([64, len(wire)]))] ^= generator.randint(1, 255)
        try:
            decoded = decompress(packets.replace_wire_bytes(data, bytes(wire)))
        except PacketError as error:
            assert "checksum" not in str(error)
            rejected_count += 1
        else:
            assert torch.equal(decoded, expected)
    assert rejected_count > 250


def replace_video(name, **changes):
    return packets.replace_video(
        read_fixture(name), replace(packets.read_video(read_fixture(name)), **changes)
    )


@pytest.mark.parametrize(
    ("name", "predicted_slice"), [("v3/h264", b"\x41\x9a"), ("v3/hevc", b"\2\1\xd0")]
)
def test_frame_must_be_one_self_contained_picture(name, predicted_slice):
    (picture,) = packets.read_video(read_fixture(name)).pictures
    with pytest.raises(PacketError, match="hold 2 pictures"):
        decompress(replace_video(name, pictures=[picture * 2]))
    with pytest.raises(PacketError, match=r"declares the size \(256, 512\)"):
        decompress(replace_video(name, frame_shape=(256, 256)))
    with pytest.raises(PacketError, match="refers to others"):
        decompress(replace_video(name, pictures=[picture + b"\0\0\1" + predicted_slice]))


def test_packets_of_many_frame_sizes_leave_few_decoders_open():
    close_codecs()
    initial_count = usage.measure_resources()["coders"]
    for width in range(256, 1280, 64):
        frames = torch.full((1, 256, width), 128, dtype=torch.uint8)
        writer = SoftwareEngine("h264", CPU)
        writer.frame_shape = 256, width
        data = replace_video(
            "v3/h264", frame_shape=(256, width), pictures=writer.encode(frames, 26)
        )
        with pytest.raises(PacketError, match="other values here than on its sender"):
            decompress(data)
    writer.close()
    assert 0 < usage.measure_resources()["coders"] - initial_count <= 3
