"""Compiles a step's kernels for several GPUs, through Triton's launch path. It needs no GPU.

Each argument is a compute capability, then `:aligned` or `:unaligned`. Add `:matmul` to compile
only the kernels that use tensor cores, as the others differ little between GPUs.
"""

import re
import sys
from types import SimpleNamespace
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget

from vcllm_comm import kernels
from vcllm_comm.codec import encoder as encoding
from vcllm_comm.codec.engines.quant.codec import QuantCodec
from vcllm_comm.codec.engines.video.codec import VideoCodec
from vcllm_comm.exchange.plan import TensorSpec
from vcllm_comm.kernels.batch import Feedback, TileOffsetCache
from vcllm_comm.kernels.cuda import jit
from vcllm_comm.kernels.spans import Spans
from vcllm_comm.methods.every_step.gradient_scan import GradientScan

META = torch.device("meta")
MAX_SHARED_KB = {75: 64, 80: 163, 86: 99, 89: 99, 90: 227, 100: 227, 120: 99}
"""The maximum shared memory of one program in KB, by compute capability."""
MATMUL_KERNELS = {
    "_compute_sketch",
    "orthonormalise_sketch",
    "_project_rows",
    "fit_prediction",
    "_subtract_prediction",
    "_finish_encoding",
    "_reconstruct_tiles",
}


def mock_gpu(capability, launches):
    """Installs a mock driver, whose shared-memory limit Triton enforces for each kernel."""

    def create_launcher(source, metadata):
        def record_launch(*arguments):
            # Triton passes five internal arguments between the stream and the kernel's arguments.
            values = [
                argument.data_ptr() if torch.is_tensor(argument) else argument
                for argument in arguments[9:]
            ]
            launches.append((metadata.name, arguments[:5], values))

        return record_launch

    driver = SimpleNamespace(
        get_current_target=lambda: GPUTarget("cuda", capability, 32),
        get_current_device=lambda: capability,
        get_current_stream=lambda _: 7,
        launcher_cls=create_launcher,
        utils=SimpleNamespace(
            get_device_properties=lambda _: {"max_shared_mem": 1024 * MAX_SHARED_KB[capability]},
            load_binary=lambda name, binary, *_: (1, hash(binary), 0, 0, 1024)[
                :LOAD_BINARY_RESULT_COUNT
            ],
        ),
    )
    triton.runtime.driver.set_active(driver)
    jit._compiled.clear()


LOAD_BINARY_RESULT_COUNT = 5 if tuple(map(int, triton.__version__.split(".")[:2])) >= (3, 4) else 4


def run_step(is_unaligned):
    codec = QuantCodec(META)
    noise_mode, side, dtype = encoding.RELATIVE, 1024, torch.float32
    if is_unaligned:
        codec.max_rank = VideoCodec.max_rank
        noise_mode, side, dtype = encoding.CENTRED, 1001, torch.half
    encoder = encoding.Encoder(codec, 2, noise_mode)
    shapes = ((side, side),)
    batch = encoder.get_batch((shapes,), (encoder.compute_packet_size(shapes),))
    device_kernels = kernels.get_kernels(META)
    values = torch.empty(side * side, dtype=dtype, device=META)
    tile_offsets = TileOffsetCache([(0, 0, side, side, side)]).get_offsets([values])
    feedback = Feedback(tile_offsets, 2.0, 0.5)
    packets, analysis = encoder.encode(batch, tile_offsets, feedback)
    device_kernels.set_steps(analysis, codec._curve, 5.0)
    device_kernels.quantise_tiles(analysis)
    encoding.decode_packets(codec, batch, packets, tile_offsets, 0.5)
    device_kernels.flush_residuals(batch, tile_offsets, feedback, encoder.shaping)
    device_kernels.copy_spans(Spans([(0, side, side)], META), tile_offsets, values, to_buffer=True)
    scan = GradientScan(META)
    scan.add_specs([TensorSpec("", (side, side), dtype)])
    scan.scan_tensors({"": values}, True)
    scan.count_zeros()
    device_kernels.unpack_nibbles(device_kernels.pack_nibbles(values.bfloat16()))


def compile_step(capability, alignment, only_matmul=False):
    first_launches, second_launches, launches = [], [], []
    original_launch = jit.Kernel.__call__

    def launch_if_selected(kernel, *arguments):
        if not only_matmul or kernel._function.__name__ in MATMUL_KERNELS:
            original_launch(kernel, *arguments)

    mock_gpu(int(capability), launches)
    with mock.patch.object(jit.Kernel, "__call__", launch_if_selected):
        for step_launches in (first_launches, second_launches):
            run_step(alignment == "unaligned")
            step_launches += launches
            launches.clear()
    # The second step calls each compiled kernel directly, with the arguments Triton passed.
    assert first_launches == second_launches
    for kernel, *_ in jit._compiled:
        assert kernel._function.cache_key.endswith(jit.DIGEST)
    compiled_kernels = {compiled.name: compiled for compiled, _ in jit._compiled.values()}
    for name, compiled in compiled_kernels.items():
        assert compiled.asm["cubin"] and ".f64" not in compiled.asm["ptx"], name
    for name in ("_finish_encoding", "_reconstruct_tiles"):
        # Before sm80, the factors' exact product uses fused multiply-adds, not tensor cores.
        is_fused = re.search(r"fma\.rn\.f32", compiled_kernels[name].asm["ptx"])
        assert not is_fused or int(capability) < 80, name
    max_shared_bytes = max(compiled.metadata.shared for compiled in compiled_kernels.values())
    print(
        f"sm{capability}: {len(first_launches)} launches, "
        f"{max_shared_bytes:,} bytes of shared memory at most"
    )
    return compiled_kernels


if __name__ == "__main__":
    for argument in sys.argv[1:]:
        compile_step(*argument.split(":"))
