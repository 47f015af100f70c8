"""Tests state that threads, CUDA streams and GPUs share. The streams and GPUs are mocks."""

import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from helpers import CPU, random_tensor
from support.dry_run import META, simulate_gpu_job
from vcllm_comm import Config
from vcllm_comm.codec import matrices
from vcllm_comm.exchange.plan import TileRef
from vcllm_comm.kernels import batch
from vcllm_comm.kernels.batch import TileOffsetCache
from vcllm_comm.kernels.cuda import jit, nibbles
from vcllm_comm.methods.every_step import weight_gathers
from vcllm_comm.methods.every_step.reducer import GradientReducer
from vcllm_comm.methods.every_step.residual_storage import TileStorage
from vcllm_comm.network import connect, streams


def test_two_threads_can_claim_tiles_of_one_loaded_residual():
    storage = TileStorage("float32", CPU)
    residual = random_tensor(512, 512)
    storage.shapes["x"] = residual.shape
    storage.write("x", residual)
    tiles = [
        [TileRef("x", region)] for region in matrices.split_into_tiles(residual.shape, None, 1024)
    ]
    original_interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        with ThreadPoolExecutor(2) as pool:
            list(pool.map(storage.get_tile_buffers, tiles))
    finally:
        sys.setswitchinterval(original_interval)
    assert torch.equal(storage.read("x"), residual) and not storage.has_host_residuals


class MockStreams:
    def __init__(self, monkeypatch):
        self.current, self.waits = "default", []
        monkeypatch.setattr(
            torch.cuda, "current_stream", lambda _: self._create_stream(self.current)
        )
        monkeypatch.setattr(torch.cuda, "stream", lambda stream: self.use_stream(stream.name))

    @contextmanager
    def use_stream(self, name):
        previous, self.current = self.current, name
        yield
        self.current = previous

    def _create_stream(self, name):
        return SimpleNamespace(
            name=name, wait_stream=lambda other: self.waits.append((name, other.name))
        )


def test_a_gather_is_decoded_on_the_stream_that_started_it(monkeypatch):
    cuda = MockStreams(monkeypatch)
    config = Config(weight_bits=6)
    decoded_on = []
    monkeypatch.setattr(
        weight_gathers, "capture_stream", lambda _: streams.capture_stream(torch.device("cuda"))
    )
    with simulate_gpu_job(2, 1):
        reducer = GradientReducer([], config, connect.create_transport(None, META))
        reducer.connect(reducer.transport)
        encoder = weight_gathers.create_weight_encoder(config, META, [])
        gathers = weight_gathers.WeightGathers(reducer, reducer.transport, encoder, lambda: None)
        gathers._coder.decode = lambda *_: decoded_on.append(cuda.current)
        with cuda.use_stream("gathers"):
            part = weight_gathers.ParameterSegment("x", (128, 128), 8192)
            finish = gathers.start((part,), torch.empty(128 * 128, device=META))
        finish()
    assert decoded_on == ["gathers"] and cuda.waits == [("default", "gathers")]


def test_offset_table_is_reused_for_moved_tensors_but_not_across_streams():
    offset_cache = TileOffsetCache([(0, 0, 8, 8, 8)])
    table = offset_cache.get_offsets([random_tensor(8, 8)]).table
    assert offset_cache.get_offsets([random_tensor(8, 8)]).table is table
    with mock.patch.object(batch, "get_current_stream", return_value="another"):
        assert offset_cache.get_offsets([random_tensor(8, 8)]).table is not table


def test_a_tile_may_not_cross_a_gap_between_rows():
    rows = torch.zeros(2, 100)[:, :64]
    assert TileOffsetCache([(0, 72, 7, 8, 8)]).get_offsets([rows]).table.tolist() == [[108, 8]]
    with pytest.raises(ValueError, match="contiguous"):
        TileOffsetCache([(0, 56, 2, 8, 8)]).get_offsets([rows])


def test_kernel_launches_on_its_tensors_device_not_the_current_one():
    device_stack, launched_on = [0], []

    @contextmanager
    def select_device(device_index):
        device_stack.append(device_index)
        yield
        device_stack.pop()

    def record_launch(*_):
        launched_on.append(device_stack[-1])

    with (
        mock.patch.object(
            jit,
            "driver",
            SimpleNamespace(active=SimpleNamespace(get_current_device=lambda: device_stack[-1])),
        ),
        mock.patch.object(jit.Kernel, "_launch_through_triton", record_launch),
        mock.patch.object(torch.cuda, "device", select_device),
        mock.patch.object(torch.Tensor, "get_device", lambda _: 3),
    ):
        nibbles.unpack_nibbles(torch.empty(9, dtype=torch.int16, device=META))
    assert launched_on == [3] and device_stack == [0]
