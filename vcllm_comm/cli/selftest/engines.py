"""Checks that each engine's packets decode identically on a CPU, and have about a CPU's SNR."""

from collections.abc import Iterator

import torch

from ...codec.engines.registry import REGISTRY, CodecEntry
from ...codec.engines.select import select_codec
from ...codec.engines.timing import create_noisy_sample
from ...codec.tensor import compress, decompress
from ...errors import EngineError, PacketError
from .results import ABSENT, FAILED, PASSED, CheckResult

_BITS = 2.0
_SIDE = 1536
# Video encoders differ in their coding tools, so they get a wider tolerance than quant.
_MAX_SNR_DROP_DB = {"quant": 0.3}
_MAX_VIDEO_SNR_DROP_DB = 2.5


def check_engines(device: torch.device) -> Iterator[CheckResult]:
    tensor = create_noisy_sample(_SIDE, _SIDE)
    tensor[::5] = 0
    for entry in REGISTRY:
        try:
            select_codec(entry.backend, entry.name, device, bits=None)
        except EngineError as error:
            yield CheckResult(str(entry), FAILED if entry.name == "quant" else ABSENT, str(error))
            continue
        for role, check_role in (("encodes", _check_encoder), ("decodes", _check_decoder)):
            try:
                yield CheckResult(f"{entry} {role}", *check_role(entry, tensor, device))
            except (EngineError, PacketError) as error:
                is_absent = isinstance(error, EngineError) and _is_missing_dependency(error)
                yield CheckResult(f"{entry} {role}", ABSENT if is_absent else FAILED, str(error))


def _check_encoder(
    entry: CodecEntry, tensor: torch.Tensor, device: torch.device
) -> tuple[str, str]:
    data = compress(tensor.to(device), _BITS, codec=entry.name, backend=entry.backend)
    decoded = decompress(data, device=device, backend=entry.backend).cpu()
    snr_db, reference_snr_db = (
        _compute_snr_db(tensor, result)
        for result in (decoded, decompress(compress(tensor, _BITS, codec="quant")))
    )
    has_enough_snr = snr_db > reference_snr_db - _MAX_SNR_DROP_DB.get(
        entry.name, _MAX_VIDEO_SNR_DROP_DB
    )
    detail = (
        f"{snr_db:.2f} dB at {8 * len(data) / tensor.numel():.2f} bits; "
        f"quant on the CPU has {reference_snr_db:.2f}"
    )
    try:
        is_identical = torch.equal(decoded, decompress(data))
    except EngineError:
        return PASSED if has_enough_snr else FAILED, f"{detail}. The CPU has no decoder for it"
    outcome = PASSED if has_enough_snr and is_identical else FAILED
    return outcome, f"{detail}, and decodes it to {'the same' if is_identical else 'other'} bits"


def _check_decoder(
    entry: CodecEntry, tensor: torch.Tensor, device: torch.device
) -> tuple[str, str]:
    data = compress(tensor, _BITS, codec=entry.name)
    decoded = decompress(data, device=device, backend=entry.backend).cpu()
    if torch.equal(decoded, decompress(data)):
        return PASSED, "a CPU's packet gives the same bits"
    return FAILED, "a CPU's packet gives other bits"


def _is_missing_dependency(error: EngineError) -> bool:
    """Whether NVENC or PyAV is just absent, which does not count as a failure."""
    return "has no NVENC" in str(error) or "needs PyAV" in str(error)


def _compute_snr_db(original: torch.Tensor, decoded: torch.Tensor) -> float:
    return 10 * torch.log10(original.square().sum() / (original - decoded).square().sum()).item()
