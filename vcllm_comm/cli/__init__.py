"""The `vcllm-comm` command."""

import argparse
from collections.abc import Sequence

from .. import __version__
from ..errors import ConfigError, EngineError
from . import bench, coordinator, doctor, packing, selftest


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="vcllm-comm", description="Tools for vcllm-comm.")
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(required=True, metavar="command")
    for command in (doctor, selftest, bench, coordinator, packing):
        command.add_command(commands)
    arguments = parser.parse_args(argv)
    try:
        return arguments.run(arguments)
    except (ConfigError, EngineError) as error:
        raise SystemExit(str(error)) from None
