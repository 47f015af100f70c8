"""`vcllm-comm pack` and `unpack`."""

import argparse
import signal
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch

from ..config import BACKENDS, CODECS, Config
from ..errors import ConfigError, PacketError
from ..weights import hub, packing
from ..weights.bit_allocation import Sensitivity

_SECONDS_BETWEEN_REPORTS = {True: 0.2, False: 10}
"""Keyed by whether the output is a terminal, since a log should get few lines."""
_STOP_SIGNALS = (signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM)


def add_command(commands: Any) -> None:
    pack = commands.add_parser("pack", help="compress a safetensors file or a Hugging Face model")
    unpack = commands.add_parser("unpack", help="restore a packed model's file or directory")
    pack.add_argument("source", help="a file, a directory, or a model name on the Hugging Face Hub")
    unpack.add_argument("source", type=Path)
    for parser, run in ((pack, _run_pack), (unpack, _run_unpack)):
        parser.add_argument("target", type=Path, help="must not exist yet")
        parser.add_argument("--device", type=_parse_device, default="cpu", help="such as cuda:0")
        parser.add_argument("--quiet", action="store_true", help="show no progress")
        parser.set_defaults(run=run)
    pack.add_argument("--bits", default=4.0, help="the mean for a matrix's values; default: 4")
    pack.add_argument(
        "--equal-bits",
        action="store_true",
        help="give every matrix --bits, and do not run the model to find the sensitive ones",
    )
    pack.add_argument("--codec", default="quant", choices=CODECS, help="default: quant")
    pack.add_argument("--backend", default="auto", choices=BACKENDS)
    pack.add_argument(
        "--exclude",
        action="append",
        default=[],
        metavar="PATTERN",
        help="keep tensors with such names lossless, as in '*embed*'; may be repeated",
    )


def _run_pack(arguments: argparse.Namespace) -> int:
    config = Config(
        **{key: vars(arguments)[key] for key in ("bits", "codec", "backend", "exclude")}
    )
    target = arguments.target
    device = arguments.device
    with (
        _report_progress_and_errors(arguments.quiet) as progress,
        hub.resolve_model_path(arguments.source) as source,
    ):
        measure = (
            dict
            if arguments.equal_bits
            else partial(_try_measure_sensitivities, source, device, progress)
        )
        size = packing.pack_model(source, target, config, device, progress, measure)
    packed_size = target.stat().st_size
    print(f"Packed {size / 1e6:,.1f} MB into {packed_size / 1e6:,.1f} MB, in {target}.")
    return 0


def _run_unpack(arguments: argparse.Namespace) -> int:
    with _report_progress_and_errors(arguments.quiet) as progress:
        size = packing.unpack_model(arguments.source, arguments.target, arguments.device, progress)
    print(f"Unpacked {size / 1e6:,.1f} MB into {arguments.target}.")
    return 0


def _try_measure_sensitivities(
    source: Path, device: torch.device, progress: packing.ProgressFactory
) -> Mapping[str, Sensitivity]:
    """Return the model's sensitivities. If measuring fails, print the cause and return `{}`."""
    try:
        if not (source / "config.json").exists():
            raise ConfigError("it has no config.json to build the model from")
        from ..inference import sensitivity

        return sensitivity.measure_sensitivities(
            source, device, partial(progress, desc="Measuring", unit="window", unit_scale=False)
        )
    except Exception as error:  # Model code can raise anything, and measuring is optional.
        cause = str(error).strip().partition("\n")[0].rstrip(".") or type(error).__name__
        print(f"Every matrix gets equal bits, since the model cannot be measured: {cause}.")
        return {}


@contextmanager
def _report_progress_and_errors(is_quiet: bool) -> Iterator[packing.ProgressFactory]:
    from tqdm import tqdm  # `selftest` must run where this is not installed.

    interval = _SECONDS_BETWEEN_REPORTS[sys.stderr.isatty()]
    try:
        with _handle_stop_signals():
            yield partial(tqdm, unit="B", unit_scale=True, mininterval=interval, disable=is_quiet)
    except KeyboardInterrupt:
        raise SystemExit("Stopped. Nothing was written.") from None
    except (OSError, EOFError, PacketError) as error:
        raise SystemExit(f"{str(error).rstrip('.')}. Nothing was written.") from None


@contextmanager
def _handle_stop_signals() -> Iterator[None]:
    """Convert `_STOP_SIGNALS` to KeyboardInterrupt, so that the partial output is removed."""
    # A signal that is ignored already, as SIGHUP is under nohup, must not stop the job.
    previous_handlers = {
        n: signal.getsignal(n) for n in _STOP_SIGNALS if signal.getsignal(n) != signal.SIG_IGN
    }

    def handle_signal(*_: object) -> None:
        # A closing terminal sends SIGHUP twice, and the second would interrupt the removal.
        for number in previous_handlers:
            signal.signal(number, signal.SIG_IGN)
        raise KeyboardInterrupt

    try:
        for number in previous_handlers:
            signal.signal(number, handle_signal)
        yield
    finally:
        for number, handler in previous_handlers.items():
            signal.signal(number, handler)


def _parse_device(name: str) -> torch.device:
    gpu_names = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    device_names = ["cpu", "cuda", *gpu_names] if gpu_names else ["cpu"]
    if name not in device_names:
        raise argparse.ArgumentTypeError(
            f"there is no {name}; choose from {', '.join(device_names)}"
        )
    return torch.empty(0, device=name).device
