"""The messages for insufficient memory and for a kernel's first compilation."""

import importlib.util
import resource
import sys

import pytest
import torch

import vcllm_comm
from support import usage
from support.ranks import run_ranks
from vcllm_comm.codec.format.packet import StoredTensor
from vcllm_comm.kernels import compile_warning

KERNEL_SOURCE = """
from vcllm_comm.kernels.cpu.jit import jit_kernel

@jit_kernel
def double(value):
    return 2 * value
"""


def decompress_with_memory_limit():
    max_bytes = int(usage.read_memory_mb("VmSize") * 2**20) + 2**30
    resource.setrlimit(resource.RLIMIT_AS, (max_bytes, max_bytes))
    with pytest.raises(
        vcllm_comm.PacketError, match=r"8\.6 GB, and cpu is out of memory.*max_values"
    ):
        vcllm_comm.decompress(
            StoredTensor(torch.float32, (2**16, 2**15), 1.0).to_bytes(), max_values=2**31
        )
    return vcllm_comm.decompress(vcllm_comm.compress(torch.ones(5000))).sum().item()


def test_tensor_larger_than_memory_raises_packet_error():
    assert run_ranks(decompress_with_memory_limit, 1) == [5000]


def test_kernel_compilation_is_cached_and_logged_once(tmp_path, caplog, monkeypatch):
    monkeypatch.setattr("numba.config.CACHE_DIR", str(tmp_path))
    (tmp_path / "kernel.py").write_text(KERNEL_SOURCE)

    def count_cache_hits():
        spec = importlib.util.spec_from_file_location("vcllm_comm.kernel", tmp_path / "kernel.py")
        module = importlib.util.module_from_spec(spec)
        monkeypatch.setitem(sys.modules, spec.name, module)
        spec.loader.exec_module(module)
        assert module.double(4) == 8
        return sum(module.double.stats.cache_hits.values())

    compile_warning.warn_once.cache_clear()
    assert [count_cache_hits(), count_cache_hits()] == [0, 1]
    assert len(caplog.records) == 1 and "is compiling its kernels" in caplog.text
