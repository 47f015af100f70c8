"""A new codec needs only a package and one registry entry."""

import shutil
import sys

from helpers import IMPORT_ENVIRONMENT, ROOT
from launching import launch_command

CODEC_SOURCE = """
import lzma

import torch

from .... import kernels
from ....kernels import columns
from ..payloads import get_level_views, iterate_payloads, compute_side_end
from ..quant.codec import QuantCodec


class Lzma(QuantCodec):
    name, waits_for_host = "lzma", True

    def encode(self, analysis, packets, bits, rate_history):
        encoded = analysis.encoded
        side = self.encode_side(analysis)
        start = compute_side_end(encoded.batch, side)
        data = bytes(len(packets))
        while start + len(data) > len(packets):
            analysis.rate_state[:, columns.TARGET_BITS] *= 0.95
            self._kernels.set_steps(analysis, self._curve, 4.0)
            self._kernels.quantise_tiles(analysis)
            headers, float_headers = encoded.headers.numpy(), encoded.float_headers.numpy()
            levels = torch.cat(get_level_views(encoded, headers, float_headers, 0))
            data = lzma.compress(levels.to(torch.int8).numpy(), preset=0)
        self.pack_side(encoded, side, 3, packets)
        packets[start : start + len(data)] = torch.tensor(list(data))

    def decode(self, batch, packets):
        encoded, checksum_errors = super().decode(batch, packets)
        for payload, levels in iterate_payloads(self.name, encoded, checksum_errors, packets):
            data = bytearray(lzma.LZMADecompressor().decompress(payload))
            parts = torch.frombuffer(data, dtype=torch.int8).split([*map(len, levels)])
            for tile_levels, part in zip(levels, parts):
                tile_levels.copy_(part)
        return encoded, checksum_errors


def open_codec(name, device):
    return Lzma(device)
"""
SCRIPT_SOURCE = """
import torch, vcllm_comm
from helpers import all_equal, compute_snr_db, create_hooked_model, create_mlp
from helpers import flatten_tensors, random_tensor, train_steps
from support.ranks import run_ranks

def train():
    model, state = create_hooked_model(create_mlp(), codec="lzma")
    losses, stats = train_steps(model, range(10)), state.stats()
    assert losses[-1] < losses[0] and stats.compression_ratio > 12
    assert (stats.engine, stats.exact_fallbacks) == ("software lzma", 0)
    return flatten_tensors(model.parameters())

if __name__ == "__main__":
    data = vcllm_comm.compress(random_tensor(200, 200), 4, codec="lzma")
    assert b"7zXZ" in data
    assert compute_snr_db(random_tensor(200, 200), vcllm_comm.decompress(data)) > 15
    assert all_equal(run_ranks(train, 2))
"""


def test_newly_registered_codec_compresses_and_trains(tmp_path):
    shutil.copytree(ROOT / "vcllm_comm", tmp_path / "vcllm_comm")
    engines = tmp_path / "vcllm_comm/codec/engines"
    (engines / "xz").mkdir()
    (engines / "xz/__init__.py").write_text(CODEC_SOURCE)
    line = 'CodecEntry("software", "lzma", 3, ".xz"),'
    registry = engines / "registry.py"
    registry.write_text(registry.read_text().replace("REGISTRY = (", f"REGISTRY = ({line}"))
    (tmp_path / "use.py").write_text(SCRIPT_SOURCE)
    env = {"PYTHONPATH": f"{tmp_path}:{IMPORT_ENVIRONMENT['PYTHONPATH']}"}
    launch_command(sys.executable, "use.py", cwd=tmp_path, env=env)
