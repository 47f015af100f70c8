"""Extends the launcher to ranks that a script starts through multiprocessing or Lightning."""

import multiprocessing.process
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import wrapt

from ..compat.patching import PatchSet
from .auto_register import AutoRegistrar

_registrars: list[AutoRegistrar] = []
"""This process's `AutoRegistrar`. A forked child inherits it, and a spawned child creates one."""
has_children = False


def install_registrar(options: Mapping[str, Any]) -> AutoRegistrar:
    """Install an `AutoRegistrar` in this process and in its future multiprocessing children."""

    @contextmanager
    def wrap_start(process: multiprocessing.process.BaseProcess) -> Iterator[None]:
        global has_children
        with PatchSet() as patches:
            # A DataLoader's workers are daemons, and train nothing.
            if not process.daemon:
                has_children = True
                patches.set_attribute(process, "run", _ChildRun(process, options))
            yield

    _registrars.append(AutoRegistrar(options))
    PatchSet().surround_method(multiprocessing.process.BaseProcess, "start", wrap_start)
    return _registrars[-1]


class _ChildRun:
    """A picklable replacement for `Process.run` that runs the child with an `AutoRegistrar`."""

    def __init__(
        self, process: multiprocessing.process.BaseProcess, options: Mapping[str, Any]
    ) -> None:
        self._process = process
        self._options = options

    def __call__(self) -> None:
        registrar = _registrars[-1] if _registrars else install_registrar(self._options)
        type(self._process).run(self._process)
        registrar.wait_for_machines()
        registrar.log_summary(None)


def patch_lightning_launcher(flags: Sequence[str]) -> None:
    """Make Lightning start its ranks under the launcher."""

    def insert_launcher(command: Sequence[str]) -> list[str]:
        return [command[0], "-m", "vcllm_comm.run", *flags, *command[1:]]

    def build_basic_command(original: Callable[[], Sequence[str]]) -> list[str]:
        return insert_launcher(original())

    def build_hydra_command(original: Callable[..., Any], local_rank: int) -> tuple[list[str], str]:
        command, working_directory = original(local_rank)
        return insert_launcher(command), working_directory

    def patch_module(module: Any) -> None:
        patches = PatchSet()
        patches.wrap_method(module, "_basic_subprocess_cmd", build_basic_command)
        patches.wrap_method(module, "_hydra_subprocess_cmd", build_hydra_command)

    for package in ("lightning.fabric", "lightning_fabric"):
        module_name = f"{package}.strategies.launchers.subprocess_script"
        wrapt.register_post_import_hook(patch_module, module_name)
