"""Makes DeepSpeed apply the `vcllm` block of its JSON, in a script that never imports vcllm-comm.

Every Python process of the environment calls `install_finder` at start-up: through
vcllm_comm.start from Python 3.15, and through vcllm_comm.pth before. So this module imports nothing
until DeepSpeed is imported, and raises only in a job that has the block.
"""

import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any


def install_finder() -> None:
    if not any(isinstance(finder, DeepSpeedFinder) for finder in sys.meta_path):
        sys.meta_path.insert(0, DeepSpeedFinder())


class DeepSpeedFinder:
    """Lets the other finders locate DeepSpeed, and wraps the loader that they return."""

    # The import lock guards this flag, which ends the recursion through `sys.meta_path`.
    _is_searching = False

    def find_spec(
        self, fullname: str, path: object = None, target: object = None
    ) -> "ModuleSpec | None":
        if fullname != "deepspeed" or fullname in sys.modules or self._is_searching:
            return None
        from importlib.util import find_spec

        self._is_searching = True
        try:
            spec = find_spec(fullname)
        finally:
            self._is_searching = False
        if spec is not None and hasattr(spec.loader, "exec_module"):
            spec.loader = ActivatingLoader(spec.loader)  # type: ignore[assignment]
        return spec


class ActivatingLoader:
    """A proxy, since the original loader may be shared with other modules."""

    _loader: "Any" = None

    def __init__(self, loader: object) -> None:
        self._loader = loader

    def __getattr__(self, name: str) -> object:
        return getattr(self._loader, name)

    def exec_module(self, module: "ModuleType") -> None:
        if module.__spec__ is not None:
            module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        if (engine_class := vars(module).get("DeepSpeedEngine")) is None:
            return
        try:
            from vcllm_comm.deepspeed import activation

            activation.install_activation()
        except Exception as error:
            _reject_block(engine_class, error)


def _reject_block(engine_class: "Any", cause: Exception) -> None:
    """Make an engine with a block raise, since it would otherwise train uncompressed.

    This patch cannot use `PatchSet`, since it applies only if vcllm_comm fails to import.
    """
    from functools import wraps

    original_init = engine_class.__init__

    @wraps(original_init)
    def checked_init(*args: object, **kwargs: object) -> None:
        settings = getattr(kwargs.get("config_class"), "_param_dict", {})
        if settings.get("vcllm") not in (None, False):
            raise ImportError(
                f'The DeepSpeed JSON has a "vcllm" block, but vcllm-comm does not load: {cause!r}. '
                'Reinstall vcllm-comm, or set "vcllm": false.'
            ) from cause
        original_init(*args, **kwargs)

    engine_class.__init__ = checked_init
