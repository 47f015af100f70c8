"""`Config`: the validated settings shared by keyword arguments and JSON files."""

import difflib
import json
import numbers
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any, Self

from .codec.engines import registry
from .errors import ConfigError

MIN_BITS, MAX_BITS = 0.5, 8.0
_MIN_LOCAL_BITS = 0.125
CODECS = ("auto", *registry.CODEC_IDS)
BACKENDS = ("auto", *registry.BACKENDS)
STATE_DTYPES = ("float32", "bfloat16", "int4")
_LOCAL_STEPS_SETTINGS = (
    "sync_delay",
    "outer_lr",
    "outer_momentum",
    "outer_boost",
    "offload",
    "coordinator",
    "min_machines",
)
_EVERY_STEP_SETTINGS = ("start_step", "weight_bits", "state_dtype", "adaptive")


class DefaultBits(float):
    """Marks `bits` as a default, which may be replaced by one that suits the optimizer."""


def _define_setting(default: Any, description: str) -> Any:
    """Return a field whose `description` appears in docstrings and the launcher's `--help`."""
    return field(default=default, metadata={"description": description})


@dataclass(frozen=True, kw_only=True)
class Config:
    """How tensors are compressed. Every rank needs the same values, except for `backend`."""

    bits: float = _define_setting(
        DefaultBits(2),
        "Bits per compressed value: 0.5 to 8, or from 0.125 with local_steps. For Muon, 5.",
    )
    codec: str = _define_setting(
        "auto",
        "hevc, h264, quant, or auto: video if it is measured not to slow the step, else quant.",
    )
    backend: str = _define_setting("auto", "nvenc, software, or auto: NVENC where it works.")
    error_feedback: bool = _define_setting(True, "Add the compression error to later gradients.")
    start_step: int = _define_setting(
        0, "The number of uncompressed steps before compression begins."
    )
    exclude: Sequence[str] = _define_setting(
        (), "Shell-style patterns for the names of parameters that stay uncompressed."
    )
    weight_bits: float | None = _define_setting(
        None, "Under ZeRO and FSDP2, bits for the weights that ranks gather. None is uncompressed."
    )
    state_dtype: str = _define_setting(
        "float32", "How the error-feedback residual is stored: float32, bfloat16 or int4."
    )
    adaptive: bool = _define_setting(False, "Compress only while that is measured to be faster.")
    local_steps: int = _define_setting(
        1, "Above 1, machines train independently and sync their weights once in this many steps."
    )
    sync_delay: int = _define_setting(
        2, "With local_steps, the steps after which a sync is applied."
    )
    outer_lr: float = _define_setting(
        1.0, "With local_steps, the learning rate of the SGD that applies the pseudo-gradient."
    )
    outer_momentum: float = _define_setting(0.4, "With local_steps, that SGD's Nesterov momentum.")
    outer_boost: float | None = _define_setting(
        None,
        "With local_steps, a factor on whitened pseudo-gradients. None follows the machine count.",
    )
    offload: bool = _define_setting(
        False, "With local_steps, keep that SGD's state in host memory."
    )
    coordinator: str | None = _define_setting(
        None,
        "With local_steps, HOST:PORT of the coordinator through which machines join and leave.",
    )
    min_machines: int = _define_setting(
        2, "With a coordinator, the minimum number of machines for training to continue."
    )

    def __post_init__(self) -> None:
        local_steps = parse_integer("local_steps", self.local_steps, minimum=1)
        validated: dict[str, Any] = {
            "bits": _parse_bits(
                "bits", self.bits, _MIN_LOCAL_BITS if local_steps > 1 else MIN_BITS
            ),
            "codec": parse_choice("codec", self.codec, CODECS),
            "backend": parse_choice("backend", self.backend, BACKENDS),
            "error_feedback": parse_boolean("error_feedback", self.error_feedback),
            "start_step": parse_integer("start_step", self.start_step),
            "exclude": _parse_patterns("exclude", self.exclude),
            "state_dtype": parse_choice("state_dtype", self.state_dtype, STATE_DTYPES),
            "adaptive": parse_boolean("adaptive", self.adaptive),
            "local_steps": local_steps,
            "sync_delay": parse_integer("sync_delay", self.sync_delay, minimum=1),
            "outer_lr": _parse_number("outer_lr", self.outer_lr),
            "outer_momentum": _parse_number("outer_momentum", self.outer_momentum),
            "offload": parse_boolean("offload", self.offload),
            "min_machines": parse_integer("min_machines", self.min_machines, minimum=1),
        }
        codec, backend = validated["codec"], validated["backend"]
        engine_names = [str(engine) for engine in registry.REGISTRY]
        if "auto" not in (codec, backend) and f"{backend} {codec}" not in engine_names:
            raise ConfigError(f'{codec} uses no video engine. Remove backend="{backend}".')
        if validated["bits"] < MIN_BITS:
            if codec not in ("auto", "quant") or backend == "nvenc":
                raise ConfigError(f'Video needs bits={MIN_BITS:g} or more. Use codec="quant".')
            validated["codec"] = "quant"
        if self.coordinator is not None:
            validated["coordinator"] = str(self.coordinator).strip()
            split_address(validated["coordinator"])
            # Machines that join later cannot take part in timing the engines.
            if validated["codec"] == "auto":
                validated["codec"] = "hevc" if backend == "nvenc" else "quant"
        elif validated["min_machines"] != Config.min_machines:
            raise ConfigError(
                'min_machines needs a coordinator. Set coordinator="HOST:PORT", or remove it.'
            )
        if self.weight_bits is not None:
            validated["weight_bits"] = _parse_bits("weight_bits", self.weight_bits)
        if self.outer_boost is not None:
            validated["outer_boost"] = _parse_number("outer_boost", self.outer_boost)
        for name, value in validated.items():
            object.__setattr__(self, name, value)
        self._check_local_steps()

    def _check_local_steps(self) -> None:
        is_local = self.local_steps > 1
        unsupported = _EVERY_STEP_SETTINGS if is_local else _LOCAL_STEPS_SETTINGS
        for name in unsupported:
            if getattr(self, name) != getattr(Config, name):
                if is_local:
                    raise ConfigError(f"{name} does not work with local_steps. Remove one of them.")
                raise ConfigError(f"{name} needs local_steps. Set local_steps=10, or remove it.")
        if is_local and self.sync_delay > self.local_steps:
            raise ConfigError(
                f"sync_delay must be at most local_steps, {self.local_steps}, "
                f"not {self.sync_delay}."
            )
        if not 0 < self.outer_lr <= 2:
            raise ConfigError(f"outer_lr must be above 0 and at most 2, not {self.outer_lr:g}.")
        if not 0 <= self.outer_momentum < 1:
            raise ConfigError(
                f"outer_momentum must be 0 or more and under 1, not {self.outer_momentum:g}."
            )
        if self.outer_boost is not None and not 1 <= self.outer_boost <= 8:
            raise ConfigError(f"outer_boost must be from 1 to 8, not {self.outer_boost:g}.")

    def to_blocking_config(self) -> Self:
        """Return these settings for a blocking transfer, where `auto` always selects quant.

        Such a transfer overlaps nothing, so video's encoding time could never be hidden.
        """
        can_select_quant = self.codec == "auto" and self.backend != "nvenc"
        return replace(self, codec="quant") if can_select_quant else self

    @classmethod
    def from_dict(cls, options: Mapping[str, Any]) -> Self:
        """Like `Config(**options)`, but a misspelt key gets a suggestion."""
        if not isinstance(options, Mapping):
            raise ConfigError(f'Settings must be an object like {{"bits": 2}}, not {options!r}.')
        field_names = [setting.name for setting in fields(cls)]
        for key in options:
            if key not in field_names:
                raise ConfigError(
                    f"Unknown setting {key!r}. {format_suggestion(str(key), field_names)}"
                )
        return cls(**options)

    @classmethod
    def from_file(cls, path: str | os.PathLike[str]) -> Self:
        """Read a JSON object of settings."""
        return cls.from_dict(read_settings(path))


def read_settings(path: str | os.PathLike[str]) -> dict[str, Any]:
    """Return the validated settings that the JSON file at `path` contains."""
    try:
        # The json module detects the encoding of bytes, and skips a byte-order mark.
        options = json.loads(Path(path).read_bytes(), object_pairs_hook=_reject_duplicate_keys)
        Config.from_dict(options)
    except OSError as error:
        raise ConfigError(f"Cannot read {path}: {error.strerror}.") from error
    except (json.JSONDecodeError, UnicodeDecodeError) as error:
        raise ConfigError(
            f"{path} is not valid JSON: {error}. "
            "Save it as UTF-8, with double quotes and no comments or trailing commas."
        ) from error
    except ConfigError as error:
        raise ConfigError(f"{path}: {error}") from None
    return options


def _reject_duplicate_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    options: dict[str, Any] = {}
    for key, value in pairs:
        if key in options:
            raise ConfigError(f"{key!r} is set twice. Keep one.")
        options[key] = value
    return options


def split_address(address: str) -> tuple[str, int]:
    host, _, port = address.rpartition(":")
    if not host or "/" in host or not port.isdecimal() or not 0 < int(port) < 1 << 16:
        raise ConfigError(
            f"A coordinator's address is HOST:PORT, as in 10.0.0.1:29510, not {address!r}."
        )
    return host.strip("[]"), int(port)


def format_suggestion(word: str, candidates: Sequence[str]) -> str:
    # "h265" means HEVC, but is spelt more like "h264".
    close_matches = difflib.get_close_matches(
        word.strip().lower().replace("h265", "hevc"), candidates, n=1
    )
    return (
        f"Did you mean {close_matches[0]!r}?"
        if close_matches
        else f"Choose from {', '.join(candidates)}."
    )


def _parse_number(name: str, value: object) -> float:
    if isinstance(value, numbers.Real | str) and not isinstance(value, bool):
        try:
            return float(value)
        except ValueError:
            pass
    raise ConfigError(f"{name} must be a number such as 2, not {value!r}.")


def _parse_bits(name: str, value: object, minimum: float = MIN_BITS) -> float:
    bits = _parse_number(name, value)
    if not minimum <= bits <= MAX_BITS:
        raise ConfigError(f"{name} must be from {minimum:g} to {MAX_BITS:g}, not {value!r}.")
    return value if isinstance(value, DefaultBits) else bits


def parse_integer(name: str, value: object, minimum: int = 0) -> int:
    count = _parse_number(name, value)
    if count < minimum or not count.is_integer():
        raise ConfigError(f"{name} must be an integer, {minimum} or more, not {value!r}.")
    return int(count)


def parse_choice(name: str, value: object, choices: Sequence[str]) -> str:
    word = str(value).strip().lower().removeprefix("torch.")
    if word not in choices:
        raise ConfigError(f"Unknown {name} {value!r}. {format_suggestion(word, choices)}")
    return word


def parse_boolean(name: str, value: object) -> bool:
    word = str(value).strip().lower()
    if word not in ("true", "false", "1", "0"):
        raise ConfigError(f"{name} must be true or false, not {value!r}.")
    return word in ("true", "1")


def _parse_patterns(name: str, value: object) -> tuple[str, ...]:
    if isinstance(value, str):
        return (value,)
    if isinstance(value, list | tuple) and all(isinstance(item, str) for item in value):
        return tuple(value)
    raise ConfigError(f'{name} must be a list of patterns like ["*.embed*"], not {value!r}.')
