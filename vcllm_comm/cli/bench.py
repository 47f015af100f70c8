"""`vcllm-comm bench`: times real exchanges on a cluster, and reports if compression is faster."""

import argparse
import json
import os
import textwrap
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, cast

import torch
import torch.distributed as dist

from ..codec.engines.timing import create_decaying_sample, time_stages
from ..config import Config
from ..errors import ConfigError, EngineError
from ..exchange.operations import AllReduce
from ..exchange.plan import TensorSpec
from ..exchange.reducer import create_reducer
from ..methods.every_step.reducer import GradientReducer
from ..network import connect, control
from .advice import ROUND_TRIPS_PER_EXCHANGE, Timing, recommend_config
from .estimate import estimate_timings

_MATRIX_SIDE = 1024
_MAX_MATRICES = 32
_MIN_TRANSFER_SECONDS = 0.5
_PING_COUNT = 8
_USAGE = (
    "Run it under torchrun on every machine, with your job's own launch options:\n"
    "  torchrun --nnodes 2 --nproc-per-node 1 ... -m vcllm_comm bench --parameters 125e6\n"
    "Or describe the cluster, on one machine of the kind that you would use:\n"
    "  python -m vcllm_comm bench --machines 8 --megabits 100 --parameters 1e9 --step-seconds 2"
)


@dataclass(frozen=True)
class _Cluster:
    device: torch.device
    group: dist.ProcessGroup | None
    """The process group to time, or None for the default group."""


def add_command(commands: Any) -> None:
    parser = commands.add_parser(
        "bench",
        help="measure the link and engines, or take a described link, and advise",
        epilog=_USAGE,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument(
        "--parameters",
        type=_parse_positive_float,
        default=125e6,
        help="your model's size; default: 125e6",
    )
    parser.add_argument(
        "--step-seconds",
        type=_parse_positive_float,
        help="a step's time on one rank, with nothing sent",
    )
    parser.add_argument("--bits", default=2.0, help="default: 2")
    parser.add_argument("--json", type=Path, help="where rank 0 also writes the results")
    parser.add_argument("--machines", type=int, help="with --megabits: describe a cluster")
    parser.add_argument(
        "--megabits", type=_parse_positive_float, help="the slowest machine's Mbit/s, each way"
    )
    parser.add_argument(
        "--round-trip-ms", type=_parse_positive_float, default=50, help="of that link; default: 50"
    )
    parser.set_defaults(run=run_bench)


def run_bench(arguments: argparse.Namespace) -> int:
    config = Config(bits=arguments.bits)
    if (arguments.machines, arguments.megabits) != (None, None):
        if (arguments.machines or 0) < 2 or not arguments.megabits:
            raise SystemExit("To describe a cluster, pass --megabits, and --machines of 2 or more.")
        link = arguments.megabits, arguments.round_trip_ms / 1000
        _print_on_rank_zero(
            "These are estimates: compression is timed on this machine, and the link is computed."
        )
        timings = estimate_timings(config, arguments.parameters, arguments.machines, *link)
        _report_results(arguments, timings, *link)
        return 0
    if int(os.environ.get("WORLD_SIZE", "1")) < 2:
        raise SystemExit(f"There is no second rank to measure a link to. {_USAGE}")
    with _open_process_group() as cluster:
        rank_count = dist.get_world_size()
        _print_on_rank_zero(
            f"{rank_count} ranks on {cluster.device.type}, over {dist.get_backend(cluster.group)}."
        )
        timings = [
            _time_uncompressed(cluster, arguments.parameters, dtype) for dtype in ("fp32", "fp16")
        ]
        megabits = (
            64 * (rank_count - 1) / rank_count * arguments.parameters / timings[0].seconds / 1e6
        )
        round_trip_seconds = _time_round_trip(cluster)
        _print_on_rank_zero(
            f"Over the slowest link, an all-reduce moves {megabits:,.0f} Mbit/s, "
            f"and a round trip takes {1000 * round_trip_seconds:,.1f} ms."
        )
        for candidate in _list_candidate_configs(config, cluster.device):
            try:
                timings.append(
                    _time_compressed(candidate, cluster, arguments.parameters, round_trip_seconds)
                )
            except (ConfigError, EngineError) as error:
                _print_on_rank_zero(
                    f"{candidate.backend} {candidate.codec} cannot be used here. {error}"
                )
        _report_results(arguments, timings, megabits, round_trip_seconds)
    return 0


def _report_results(
    arguments: argparse.Namespace, timings: list[Timing], megabits: float, round_trip_seconds: float
) -> None:
    advice, recommended_config = recommend_config(
        timings, arguments.step_seconds, round_trip_seconds, arguments.parameters
    )
    _print_on_rank_zero(f"\n{_format_table(timings, arguments.parameters)}\n\n{advice}")
    if arguments.json and _is_rank_zero():
        results = {
            "megabits": megabits,
            "timings": [*map(asdict, timings)],
            "config": recommended_config,
        }
        results["round_trip_ms"] = 1000 * round_trip_seconds
        arguments.json.write_text(json.dumps(results, indent=2) + "\n")


def _list_candidate_configs(config: Config, device: torch.device) -> list[Config]:
    video = ("hevc", "nvenc") if device.type == "cuda" else ("h264", "software")
    return [
        replace(config, codec=codec, backend=backend)
        for codec, backend in (video, ("quant", "software"))
    ]


def _time_round_trip(cluster: _Cluster) -> float:
    transport = connect.create_transport(cluster.group, cluster.device)

    def send_pings() -> None:
        # On NCCL a ping takes half a round trip, as all ranks send at once. Gloo first waits for
        # the receiver's ready message, so it takes a full round trip.
        for _ in range(_PING_COUNT if transport.channel.has_tags else 2 * _PING_COUNT):
            control.all_gather_int(transport, 0)

    return _time_slowest_rank(send_pings, cluster.device) / _PING_COUNT


def _extrapolate_seconds(seconds: float, latency: float, factor: float) -> float:
    """Scale a sample's time by `factor` to the whole model's. The `latency` part does not grow."""
    latency = min(latency, seconds / 2)
    return latency + (seconds - latency) * factor


def _time_uncompressed(cluster: _Cluster, parameter_count: float, dtype_name: str) -> Timing:
    """Time an uncompressed all-reduce, growing the buffer until bandwidth dominates latency.

    The buffer never grows beyond the model's size.
    """
    dtype = torch.float32 if dtype_name == "fp32" else torch.float16
    size = _MATRIX_SIDE**2 // 4

    def time_all_reduce(size: int) -> float:
        buffer = torch.zeros(size, dtype=dtype, device=cluster.device)
        return _time_slowest_rank(
            partial(dist.all_reduce, buffer, group=cluster.group), cluster.device
        )

    latency = time_all_reduce(1)
    while True:
        size = min(size, max(1, round(parameter_count)))
        seconds = time_all_reduce(size)
        is_largest = size >= min(round(parameter_count), _MAX_MATRICES * _MATRIX_SIDE**2)
        if seconds - latency >= _MIN_TRANSFER_SECONDS or is_largest:
            return Timing(
                f"Uncompressed, {dtype_name}",
                _extrapolate_seconds(seconds, latency, parameter_count / size),
            )
        size *= 4


def _time_compressed(
    config: Config, cluster: _Cluster, parameter_count: float, round_trip_seconds: float
) -> Timing:
    """Time a compressed all-reduce of matrices whose spectrum decays like a gradient's."""
    device = cluster.device
    matrix_count = min(_MAX_MATRICES, max(1, round(parameter_count / _MATRIX_SIDE**2)))
    generator = torch.Generator().manual_seed(dist.get_rank())
    gradient = create_decaying_sample((_MATRIX_SIDE, _MATRIX_SIDE), _MATRIX_SIDE, device, generator)
    gradient += 0.05 * torch.randn(_MATRIX_SIDE, _MATRIX_SIDE, generator=generator).to(device)
    tensors = {f"matrix{index}": torch.empty_like(gradient) for index in range(matrix_count)}
    specs = [TensorSpec.from_tensor(name, tensor) for name, tensor in tensors.items()]

    transport = connect.create_transport(cluster.group, device)
    reducer = create_reducer(
        transport, lambda _: GradientReducer(specs, config, transport), overlap=True
    )
    operation = AllReduce(reducer.specs)

    def run_step() -> None:
        reducer.steps.begin()
        reducer.submit(
            operation, {name: matrix.copy_(gradient) for name, matrix in tensors.items()}
        )
        reducer.steps.end(applied=not reducer.flush().result().overflowed)

    with closing(reducer):
        seconds = _time_slowest_rank(run_step, device)
        stats = reducer.get_stats()
    value_count = matrix_count * _MATRIX_SIDE**2
    settings = {"bits": config.bits, "codec": config.codec}
    speed = value_count * stats.steps / (stats.encode_seconds + stats.decode_seconds)
    model_seconds = _extrapolate_seconds(
        seconds, ROUND_TRIPS_PER_EXCHANGE * round_trip_seconds, parameter_count / value_count
    )
    return Timing(stats.engine, model_seconds, settings, speed)


def _time_slowest_rank(step: Callable[[], object], device: torch.device) -> float:
    """Return the slowest rank's time for `step`, as the median of a few runs after a warm-up."""

    def wait_for_ranks() -> None:
        dist.all_reduce(torch.zeros(1))

    def reduce_max(seconds: float) -> float:
        tensor = torch.tensor([seconds])
        dist.all_reduce(tensor, dist.ReduceOp.MAX)
        return tensor.item()

    return time_stages([step], device, wait_for_ranks, reduce_seconds=reduce_max)[0]


@contextmanager
def _open_process_group() -> Iterator[_Cluster]:
    device = torch.device("cpu")
    gpu_count = torch.cuda.device_count()
    if gpu_count:
        device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", "0")) % gpu_count)
        torch.cuda.set_device(device)
    # All ranks must choose the same backend, so they first connect with gloo, which all have.
    dist.init_process_group("gloo")
    has_gpu_per_rank = torch.tensor(int(gpu_count >= int(os.environ.get("LOCAL_WORLD_SIZE", "1"))))
    dist.all_reduce(has_gpu_per_rank, dist.ReduceOp.MIN)
    try:
        group = dist.new_group(backend="nccl", device_id=device) if has_gpu_per_rank else None
        yield _Cluster(device, cast(dist.ProcessGroup | None, group))
    finally:
        dist.destroy_process_group()


def _format_table(timings: list[Timing], parameter_count: float) -> str:
    from tabulate import tabulate  # `selftest` must run where this is not installed.

    def format_throughput(speed: float | None) -> str:
        return f"(compresses {speed / 1e6:,.0f}M values/s on rank 0)" if speed else ""

    rows = [
        (timing.name, timing.seconds, format_throughput(timing.values_a_second))
        for timing in timings
    ]
    table = textwrap.indent(tabulate(rows, tablefmt="plain", floatfmt=".3f"), "  ")
    return f"Seconds to average {parameter_count / 1e6:,.1f}M gradient values:\n{table}"


def _is_rank_zero() -> bool:
    return not dist.is_initialized() or dist.get_rank() == 0


def _print_on_rank_zero(text: str) -> None:
    if _is_rank_zero():
        print(text, flush=True)


def _parse_positive_float(text: str) -> float:
    try:
        if 0 < float(text) < float("inf"):
            return float(text)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"must be a number above 0, such as 1.5 or 125e6, not {text}")
