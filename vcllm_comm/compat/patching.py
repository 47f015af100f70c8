"""`PatchSet`: the one way to change another library's attributes. docs/patches.md lists them."""

import functools
import inspect
import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from types import ModuleType
from typing import Any, Self

import wrapt

from .private import get_required_attribute

PATCH_SET_ATTRIBUTE = "vcllm_patches"

_Undo = Callable[[], None]
_Installer = Callable[["_PatchStack"], _Undo]


class PatchSet:
    """Patches that are undone together: by `restore_all`, or at the end of a `with` block.

    An `owner` is a module, a class or an instance. If it lacks `name`, ConfigError is raised.
    Patches of one attribute stack, and their sets may be restored in any order. A set keeps its
    owners alive, and a copy of a set is empty.
    """

    def __init__(self) -> None:
        self._patches: list[tuple[_PatchStack, _Installer]] = []

    def wrap_method(self, owner: Any, name: str, wrapper: Callable[..., Any]) -> Self:
        """Make a call of the function or method return `wrapper(original, *args, **kwargs)`.

        For an instance method of a class, `original` is unbound and `args[0]` is the instance.
        If Dynamo traces the method, pass a plain function to `set_attribute` instead.
        """
        return self._add_patch(owner, name, functools.partial(_install_wrapper, wrapper))

    def surround_method(
        self, owner: Any, name: str, create_context: Callable[..., AbstractContextManager[Any]]
    ) -> Self:
        """Run each call of the function or method inside `create_context(*args, **kwargs)`."""

        def call(original: Any, /, *args: Any, **kwargs: Any) -> Any:
            with create_context(*args, **kwargs):
                return original(*args, **kwargs)

        return self.wrap_method(owner, name, call)

    def set_attribute(self, owner: Any, name: str, value: Any) -> Self:
        """Assign `value`. `list_patches` includes the attribute only while this set is alive."""
        return self._add_patch(owner, name, functools.partial(_install_value, value))

    def has_patch(self, owner: Any, name: str) -> bool:
        return any(stack.owner is owner and stack.name == name for stack, _ in self._patches)

    def restore_all(self) -> None:
        while self._patches:
            stack, installer = self._patches.pop()
            stack.remove_patch(installer)

    def _add_patch(self, owner: Any, name: str, installer: _Installer) -> Self:
        stack = _STACKS.setdefault((id(owner), name), _PatchStack(owner, name))
        stack.push_patch(installer)
        self._patches.append((stack, installer))
        return self

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.restore_all()

    def __reduce__(self) -> tuple[Any, ...]:
        return PatchSet, ()


def get_instance_patches(instance: object) -> PatchSet:
    """Return the set that is stored on `instance`, and so is garbage-collected with it."""
    return vars(instance).setdefault(PATCH_SET_ATTRIBUTE, PatchSet())


def restore_instance_patches(instance: object) -> None:
    """Restore and remove the set that `get_instance_patches` stored on `instance`, if any."""
    if patches := vars(instance).pop(PATCH_SET_ATTRIBUTE, None):
        patches.restore_all()


def list_patches() -> list[str]:
    """Return the qualified name of each attribute that is patched at this moment."""
    stacks = [*_STACKS.values()]
    return sorted({stack.get_qualified_name() for stack in stacks if stack.undo_by_installer})


class _PatchStack:
    """The patches of one attribute, from every set, in the order of their installation."""

    def __init__(self, owner: Any, name: str) -> None:
        self.owner = owner
        self.name = name
        self.undo_by_installer: dict[_Installer, _Undo] = {}

    def push_patch(self, installer: _Installer) -> None:
        self.undo_by_installer[installer] = installer(self)

    def remove_patch(self, installer: _Installer) -> None:
        """Undo the patches down to `installer`'s, and reinstall the later ones."""
        installers = [*self.undo_by_installer]
        index = installers.index(installer)
        for removed_installer in reversed(installers[index:]):
            self.undo_by_installer.pop(removed_installer)()
        for later_installer in installers[index + 1 :]:
            self.push_patch(later_installer)

    def get_qualified_name(self) -> str:
        if isinstance(self.owner, ModuleType):
            return f"{self.owner.__name__}.{self.name}"
        cls = self.owner if isinstance(self.owner, type) else type(self.owner)
        return f"{cls.__module__}.{cls.__qualname__}.{self.name}"


# The key has the owner's `id`, which stays valid because the stack references the owner.
_STACKS: weakref.WeakValueDictionary[tuple[int, str], _PatchStack] = weakref.WeakValueDictionary()


class _FunctionWrapper(wrapt.FunctionWrapper):
    """Deep-copied by reference, as a function is. wrapt's own wrapper raises instead."""

    def __deepcopy__(self, memo: object) -> Self:
        return self


def _install_wrapper(wrapper: Callable[..., Any], stack: _PatchStack) -> _Undo:
    owner, name = stack.owner, stack.name
    unbound = get_required_attribute(owner, name)
    is_instance_method = isinstance(owner, type) and not isinstance(
        inspect.getattr_static(owner, name), classmethod | staticmethod
    )
    # Referencing `stack` keeps it in `_STACKS` while the wrapper is installed.
    active_stack: _PatchStack | None = stack

    def call(original: Any, instance: Any, args: Any, kwargs: Any) -> Any:
        if active_stack is None:
            return original(*args, **kwargs)
        if is_instance_method and instance is not None:
            return wrapper(unbound, instance, *args, **kwargs)
        return wrapper(original, *args, **kwargs)

    handle = wrapt.wrap_object(owner, name, _FunctionWrapper, (call,))

    def remove_wrapper() -> None:
        # Under another library's closure the wrapper cannot be removed, so it is also disabled.
        nonlocal active_stack
        active_stack = None
        with suppress(wrapt.WrapperNotOutermostError):
            wrapt.unwrap_object(owner, name, handle, missing_ok=True)

    return remove_wrapper


def _install_value(value: Any, stack: _PatchStack) -> _Undo:
    owner, name = stack.owner, stack.name
    namespace = getattr(owner, "__dict__", {})
    was_inherited = name not in namespace
    original = get_required_attribute(owner, name) if was_inherited else namespace[name]
    setattr(owner, name, value)
    # A property or a slot stores the value outside `namespace`, and is restored by assignment.
    if was_inherited and name in namespace:
        return functools.partial(delattr, owner, name)
    return functools.partial(setattr, owner, name, original)
