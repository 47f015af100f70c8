"""Feed `decompress` mutated packets, most with valid checksums, under memory and time limits.

Linux only. Any outcome but a tensor or a PacketError fails, and leaves the packet in --out.
"""

import argparse
import faulthandler
import random
import resource
import sys
import time
from collections import Counter
from dataclasses import replace
from pathlib import Path

import torch

sys.path.insert(0, str(Path(__file__).parents[1]))

import vcllm_comm
from support import packets, usage
from vcllm_comm.codec.format import fields, packet

_MAX_VALUES = 1 << 20
_MAX_EXTRA_MB = 600
_TIMEOUT_SECONDS = 20
_EDGE_VALUES = [0, 1, 4, 64, 65, 255, 256]
_EDGE_VALUES += [1 << 20, 1 << 22, 1 << 31, 1 << 32, (1 << 63) - 1, 1 << 64]
_HEADER_BYTES = 48


def create_valid_packets() -> list[bytes]:
    """Return valid packets that cover each type of tile and field."""
    torch.manual_seed(0)
    low_rank = torch.randn(80, 3) @ torch.randn(3, 70) + 0.1 * torch.randn(80, 70)
    irregular = low_rank.clone()
    irregular[3] = 0
    irregular[5, 6] = torch.nan
    irregular[7, 8] = 60
    tensors = [low_rank, irregular.half(), torch.randn(5003).bfloat16()]
    codecs = ("h264", "hevc", "quant")
    compressed = [vcllm_comm.compress(t, 4, codec=codec) for t in tensors for codec in codecs]
    return [*compressed, *map(vcllm_comm.compress, (torch.ones(99, 99), torch.randn(3, 5)))]


def read_legacy_packets() -> list[bytes]:
    fixtures = Path(__file__).parents[2] / "tests/fixtures"
    return [path.read_bytes() for path in sorted(fixtures.glob("packets-v[12]/*.vclm"))]


def mutate_bytes(data: bytes, donor: bytes, rng: random.Random) -> bytes:
    body = bytearray(data[:-4])
    for _ in range(rng.choice([1, 1, 2, 6])):
        # Bias the offset towards the headers, where sizes are declared.
        offset = rng.randrange(4, max(5, rng.choice([min(_HEADER_BYTES, len(body)), len(body)])))
        start = rng.randrange(len(donor))
        size, replacement = rng.choice(
            [
                (1, rng.randbytes(1)),
                (rng.randrange(4), fields.encode_number(rng.choice(_EDGE_VALUES))),
                (rng.randrange(len(body)), b""),
                (rng.randrange(64), donor[start : start + rng.randrange(64)]),
            ]
        )
        body[offset : offset + size] = replacement
    return packet.append_checksum(bytes(body))


def mutate_wire_bytes(data: bytes, donor: bytes, rng: random.Random) -> bytes:
    """Mutate a part and fix its inner checksum, so that the entropy decoder's output is used."""
    if not (part := packets.get_first_part(data)):
        return mutate_bytes(data, donor, rng)
    return packets.replace_wire_bytes(data, mutate_bytes(part.data, donor, rng))


def mutate_video(data: bytes, donor: bytes, rng: random.Random) -> bytes:
    """Mutate the video but keep every length valid, so that the corruption reaches the decoders."""
    if not (video := packets.read_video(data)):
        return data[: rng.randrange(len(data))]
    (picture,) = video.pictures
    frame_shape = (64 * rng.randint(4, 64), 64 * rng.randint(4, 64))
    video = rng.choice(
        [
            replace(video, pictures=[mutate_bytes(picture, donor, rng)]),
            replace(video, pictures=[mutate_bytes(picture, picture, rng)]),
            replace(video, pictures=[picture * rng.choice([0, 2, 500])]),
            replace(video, frame_shape=frame_shape),
        ]
    )
    return packets.replace_video(data, video)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", type=int, default=100_000, help="default: %(default)s")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--out", type=Path, default=Path("results"), help="default: %(default)s")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    corpus = create_valid_packets() + read_legacy_packets()
    rng = random.Random(arguments.seed)
    # Each case is saved before it runs, so that it is on disk after a crash or a hang.
    arguments.out.mkdir(parents=True, exist_ok=True)
    case_path = arguments.out / f"fuzz-{arguments.seed}.vclm"
    memory_limit = int((usage.read_memory_mb("VmSize") + _MAX_EXTRA_MB) * 1e6)
    resource.setrlimit(resource.RLIMIT_AS, (memory_limit, memory_limit))
    usage.reset_peak()
    baseline_mb = usage.read_memory_mb()
    max_seconds = 0.0

    outcomes: Counter[str] = Counter()
    for case in range(1, arguments.cases + 1):
        mutate = rng.choice([mutate_bytes, mutate_wire_bytes, mutate_video])
        data = mutate(rng.choice(corpus), rng.choice(corpus), rng)
        case_path.write_bytes(data)
        faulthandler.dump_traceback_later(_TIMEOUT_SECONDS, exit=True)
        started = time.process_time()
        try:
            vcllm_comm.decompress(data, max_values=_MAX_VALUES)
            outcomes["decoded"] += 1
        except vcllm_comm.PacketError as error:
            if isinstance(error.__cause__, MemoryError):
                raise
            outcomes["refused"] += 1
        max_seconds = max(max_seconds, time.process_time() - started)
        if case % max(1, arguments.cases // 10) == 0:
            print(
                f"{outcomes['decoded']} decoded, {outcomes['refused']} refused; slowest "
                f"{max_seconds:.2f} s; peak {usage.read_memory_mb('VmHWM') - baseline_mb:.0f} MB",
                flush=True,
            )
    faulthandler.cancel_dump_traceback_later()
    case_path.unlink(missing_ok=True)


if __name__ == "__main__":
    main()
