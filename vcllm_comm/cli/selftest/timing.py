"""Times all of one rank's codec work in a step, with nothing sent, and two baseline compressors."""

from collections.abc import Callable, Iterator
from itertools import cycle

import torch

from ...codec.encoder import RELATIVE, use_codec_context
from ...codec.engines.base import describe_codec
from ...codec.engines.timing import create_decaying_sample, time_stages
from ...codec.tensor import open_encoder
from ...config import Config
from ...exchange import plan
from ...exchange.plan import Planner, Tensors, TensorSpec
from ...exchange.rounds.shard_coder import ShardCoder
from ...exchange.rounds.step_record import StepRecord
from ...methods.every_step.gradient_scan import GradientScan
from ...methods.every_step.residual_store import ResidualStore
from ...network.machines import Machines
from ...network.streams import StageTimer
from ...stats import Counters
from .results import CheckResult

# The weight shapes of one transformer block of Llama 3.2 1B.
_SHAPES = [(2048, 2048), (512, 2048), (512, 2048), (2048, 2048), *[(8192, 2048)] * 2, (2048, 8192)]
_POWER_SGD_RANK = 16
# Each value needs memory for its gradient, its residual and scratch space.
_BYTES_PER_VALUE = 12
# Video is timed on fewer values: an engine that synchronises with the host is 100 times slower.
_MAX_VIDEO_VALUES = 1 << 27

Step = Callable[[], None]


class Gradients:
    """Matrices whose spectrum decays like a gradient's."""

    def __init__(
        self, device: torch.device, value_count: float, dtype: torch.dtype = torch.float32
    ) -> None:
        self.device = device
        self.size = 0
        self.tensors: dict[str, torch.Tensor] = {}
        self._patterns: dict[torch.Size, torch.Tensor] = {}
        for shape in cycle(_SHAPES):
            if self.size >= value_count:
                break
            self.tensors[f"matrix{len(self.tensors)}"] = torch.empty(
                shape, dtype=dtype, device=device
            )
            self.size += shape[0] * shape[1]

    def refill(self) -> None:
        for tensor in self.tensors.values():
            if tensor.shape not in self._patterns:
                self._patterns[tensor.shape] = create_decaying_sample(tensor.shape, 64, self.device)
            tensor.normal_(std=0.3).add_(self._patterns[tensor.shape])


def time_compressors(device: torch.device, value_count: float) -> Iterator[CheckResult]:
    if device.type == "cuda":
        value_count = min(value_count, torch.cuda.mem_get_info(device)[0] / _BYTES_PER_VALUE)
    default_codec = open_encoder(Config(), device).codec
    if default_codec.waits_for_host:
        video_gradients = Gradients(device, min(value_count, _MAX_VIDEO_VALUES))
        yield _time_step(
            describe_codec(default_codec),
            video_gradients,
            create_codec_step(video_gradients.tensors, Config()),
        )
        del video_gradients
    gradients = Gradients(device, value_count)
    yield _time_step(
        "software quant", gradients, create_codec_step(gradients.tensors, Config(codec="quant"))
    )
    yield _time_step("bf16 cast", gradients, _create_cast_step(gradients.tensors))
    yield _time_step(
        f"PowerSGD, rank {_POWER_SGD_RANK}", gradients, _create_power_sgd_step(gradients.tensors)
    )


def create_codec_step(tensors: Tensors, config: Config) -> Step:
    """Return a step that encodes and decodes each value once, with error feedback.

    Nothing is sent: the rank decodes its own packets instead of a peer's.
    """
    device = next(iter(tensors.values())).device
    specs = tuple(TensorSpec.from_tensor(name, tensor) for name, tensor in tensors.items())
    encoder = open_encoder(config, device, RELATIVE)
    counters = Counters()
    limits = plan.compute_limits(device.type, config, encoder.codec.waits_for_host)
    rounds = Planner(Machines(range(2)), limits, {}).plan_all_reduce(specs, ())
    record = StepRecord(counters)
    timer = StageTimer(device, counters)
    residuals = ResidualStore(specs, config, encoder, {})
    coder = ShardCoder(encoder, residuals, record, timer, limits.max_batch_values)

    scan = GradientScan(device)
    scan.add_specs(specs)

    def run_step() -> None:
        with use_codec_context(device):
            scan.clear()
            scan.scan_tensors(tensors, extract_non_finite=True)
            for local_shard, remote_shard in (round_.shards for round_ in rounds):
                coder.decode(
                    [remote_shard], [1], coder.encode([remote_shard], tensors, 0.5), tensors
                )
                packet = coder.encode([local_shard], tensors, overwrite_source=True)
                coder.decode_weighted_sum(local_shard, {1: 0.5}, packet, tensors, target_scale=0.5)
            corruption = record.read(scan.count_zeros())[0].corruption
        timer.collect_times()
        if corruption:
            raise RuntimeError(corruption)

    return run_step


def _create_cast_step(tensors: Tensors) -> Step:
    def run_step() -> None:
        for tensor in tensors.values():
            tensor.copy_(tensor.bfloat16().div_(2))

    return run_step


def _create_power_sgd_step(tensors: Tensors) -> Step:
    """Return a step with the arithmetic of PyTorch's PowerSGD: error feedback and a warm start."""
    residuals = [torch.zeros_like(tensor) for tensor in tensors.values()]
    right_factors = [
        matrix.new_empty(matrix.shape[1], _POWER_SGD_RANK).normal_() for matrix in residuals
    ]

    def run_step() -> None:
        for tensor, residual, right in zip(tensors.values(), residuals, right_factors, strict=True):
            residual += tensor
            left = torch.linalg.qr(residual @ right).Q
            torch.matmul(residual.T, left, out=right)
            residual -= torch.matmul(left, right.T, out=tensor)

    return run_step


def _time_step(name: str, gradients: Gradients, step: Step) -> CheckResult:
    """Time `step` as the median of a few runs, after a first run that compiles the kernels."""
    is_gpu = gradients.device.type == "cuda"
    memory = ""

    def prepare_run() -> None:
        gradients.refill()
        if is_gpu:
            torch.cuda.reset_peak_memory_stats()

    (seconds,) = time_stages([step], gradients.device, prepare_run)
    if is_gpu:
        scratch = torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()
        memory = f", with {scratch / 1e6:,.0f} MB of scratch memory"
    milliseconds = 1e3 * seconds * 1e9 / gradients.size
    detail = f"for each 1B values; timed on {gradients.size / 1e6:,.0f}M{memory}"
    return CheckResult(name, f"{milliseconds:,.1f} ms", detail)
