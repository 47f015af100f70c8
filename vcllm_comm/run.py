"""Runs an unedited DDP, FSDP2 or DeepSpeed script with compression on.

torchrun ... -m vcllm_comm.run --bits 2 train.py [arguments]
accelerate launch ... -m vcllm_comm.run --bits 2 train.py [arguments]
deepspeed ... --module vcllm_comm.run --bits 2 train.py [arguments]
"""

import argparse
import runpy
import sys
from dataclasses import fields
from itertools import takewhile
from pathlib import Path
from typing import Any

from .config import Config, format_suggestion, read_settings
from .errors import ConfigError
from .launcher import subprocesses


def main() -> None:
    # DeepSpeed's launcher puts the script's --local_rank before all other arguments.
    launcher_arguments = list(
        takewhile(
            lambda argument: argument.startswith(("--local_rank=", "--local-rank=")), sys.argv[1:]
        )
    )
    command_line = sys.argv[1 + len(launcher_arguments) :]
    try:
        is_module, (target, *arguments), options = _parse_command_line(command_line)
        registrar = subprocesses.install_registrar(options)
    except ConfigError as error:
        raise SystemExit(str(error)) from None

    subprocesses.patch_lightning_launcher(_format_flags(options))
    sys.argv = [target, *launcher_arguments, *arguments]
    try:
        if is_module:
            runpy.run_module(target, run_name="__main__", alter_sys=True)
        else:
            if not sys.flags.safe_path:
                sys.path[0] = str(Path(target).resolve().parent)
            runpy.run_path(target, run_name="__main__")
    except SystemExit as exit_request:
        if not exit_request.code:
            registrar.wait_for_machines()
        registrar.log_summary(None if subprocesses.has_children else target)
        raise
    registrar.wait_for_machines()
    registrar.log_summary(None if subprocesses.has_children else target)


def _parse_command_line(command_line: list[str]) -> tuple[bool, list[str], dict[str, Any]]:
    """Return whether the target is a module, the target with its arguments, and the settings."""
    parsed, unknown = _create_parser().parse_known_args(command_line)
    flags = vars(parsed)
    is_module, command, config_path = (
        flags.pop("is_module"),
        flags.pop("command"),
        flags.pop("config"),
    )
    if unknown:
        known_flags = [_format_flag(setting.name) for setting in fields(Config)]
        raise ConfigError(
            f"Unknown option {unknown[0]}. "
            f"{format_suggestion(unknown[0], [*known_flags, '--config'])} The script's options go "
            "after its name."
        )
    if command[:1] == ["--"]:
        command = command[1:]
    if not command or not (is_module or Path(command[0]).exists()):
        problem = f"There is no script {command[0]}." if command else "Name a script."
        raise ConfigError(f"{problem}\n\n{__doc__}")
    return is_module, command, (read_settings(config_path) if config_path else {}) | flags


def _create_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="python -m vcllm_comm.run",
        usage="%(prog)s [settings] [-m] SCRIPT [arguments]",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    parser.add_argument("-m", dest="is_module", action="store_true", help="SCRIPT names a module.")
    parser.add_argument("--config", metavar="FILE", help="JSON settings, which flags override.")
    for setting in fields(Config):
        is_boolean = isinstance(setting.default, bool)
        action = "append" if setting.name == "exclude" else "store"
        parser.add_argument(
            *dict.fromkeys([_format_flag(setting.name), f"--{setting.name}"]),
            action=argparse.BooleanOptionalAction if is_boolean else action,
            default=argparse.SUPPRESS,
            help=f"{setting.metadata['description']} Default: {setting.default}.",
        )
    parser.add_argument("command", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)
    return parser


def _format_flags(options: dict[str, Any]) -> list[str]:
    """Return `options` as flags, which do not depend on a child process's working directory."""
    config = Config.from_dict(options)
    flags = []
    for name in options:
        value = getattr(config, name)
        if isinstance(value, bool):
            flags.append(_format_flag(name if value else f"no_{name}"))
        elif value is not None:
            items = value if name == "exclude" else [value]
            flags += [f"{_format_flag(name)}={item}" for item in items]
    return flags


def _format_flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"


if __name__ == "__main__":
    main()
