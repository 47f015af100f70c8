"""`PatchSet` installs, lists and undoes patches of modules, classes and instances."""

import copy
import functools
import gc
import itertools
import pickle
import weakref
from contextlib import contextmanager
from types import ModuleType, SimpleNamespace

import pytest
import torch

from vcllm_comm import ConfigError
from vcllm_comm.compat.patching import (
    PatchSet,
    get_instance_patches,
    list_patches,
    restore_instance_patches,
)


class Base:
    def format_text(self, text):
        return text

    @classmethod
    def get_class_name(cls):
        return cls.__name__

    @staticmethod
    def get_constant():
        return "constant"


class Derived(Base):
    pass


def create_suffix_wrapper(suffix):
    return lambda original, *args, **kwargs: original(*args, **kwargs) + suffix


def list_test_patches():
    return [name.removeprefix(f"{__name__}.") for name in list_patches() if __name__ in name]


def test_patches_are_listed_until_they_are_restored():
    module = ModuleType(__name__)
    module.limit = 1
    with PatchSet() as patches:
        patches.set_attribute(module, "limit", 2)
        patches.wrap_method(Base, "format_text", create_suffix_wrapper("!"))
        patches.wrap_method(Derived(), "format_text", create_suffix_wrapper("?"))
        assert list_test_patches() == ["Base.format_text", "Derived.format_text", "limit"]
        assert patches.has_patch(module, "limit") and not patches.has_patch(Derived, "format_text")
    assert list_test_patches() == [] and module.limit == 1


@pytest.mark.parametrize("order", [*itertools.permutations(range(4))])
@pytest.mark.parametrize("is_class", [False, True])
def test_sets_are_restored_in_any_order(order, is_class):
    instance = Derived()
    owner = Derived if is_class else instance
    patch_sets = [
        PatchSet().wrap_method(owner, "format_text", create_suffix_wrapper("0")),
        PatchSet().set_attribute(owner, "format_text", lambda *_: "1"),
        PatchSet().wrap_method(owner, "format_text", create_suffix_wrapper("2")),
        PatchSet().wrap_method(owner, "format_text", create_suffix_wrapper("3")),
    ]
    expected = "0123"
    for index in order:
        patch_sets[index].restore_all()
        expected = expected.replace(str(index), "")
        assert instance.format_text("") == (expected.lstrip("0") if "1" in expected else expected)
    assert "format_text" not in vars(owner)


def test_inherited_methods_keep_their_binding():
    with PatchSet() as patches:
        for name in ("format_text", "get_class_name", "get_constant"):
            patches.wrap_method(Derived, name, create_suffix_wrapper("!"))
        assert Derived().format_text("a") == Derived.format_text(Derived(), text="a") == "a!"
        assert Derived.get_class_name() == Derived().get_class_name() == "Derived!"
        assert Derived.get_constant() == Derived().get_constant() == "constant!"
        assert Base().format_text("a") == "a"
    assert not vars(Derived).keys() & {"format_text", "get_class_name", "get_constant"}


def test_context_receives_the_arguments_and_exits_on_an_error():
    events = []

    @contextmanager
    def record_call(instance, text):
        events.append((type(instance), text))
        yield
        events.append("exit")

    original = Base.format_text
    with pytest.raises(KeyError), PatchSet().surround_method(Base, "format_text", record_call):
        raise KeyError(Derived().format_text("a"))
    assert events == [(Derived, "a"), "exit"] and Base.format_text is original


def test_property_is_restored_through_its_setter():
    tensor = torch.zeros(1)
    with PatchSet().set_attribute(tensor, "requires_grad", True):
        assert tensor.requires_grad
    assert not tensor.requires_grad


def test_wrapper_under_another_librarys_closure_is_disabled():
    instance = Base()
    with PatchSet().wrap_method(instance, "format_text", create_suffix_wrapper("!")):
        inner = instance.format_text
        instance.format_text = functools.wraps(inner)(lambda text: inner(text) + "?")
        assert instance.format_text("a") == "a!?"
    assert instance.format_text("a") == "a?"


@pytest.mark.parametrize("method", ["set_attribute", "wrap_method", "surround_method"])
def test_missing_name_raises_and_patches_nothing(method):
    with pytest.raises(ConfigError, match=r"torch .* has no Linear\._renamed, which.*Install"):
        getattr(PatchSet(), method)(torch.nn.Linear, "_renamed", print)
    assert not hasattr(torch.nn.Linear, "_renamed")
    assert not any(name.endswith("._renamed") for name in list_patches())


def test_instance_patches_are_collected_with_the_instance():
    instance = Derived()
    get_instance_patches(instance).wrap_method(instance, "format_text", create_suffix_wrapper("!"))
    assert copy.deepcopy(instance).format_text("a") == "a!"
    reference = weakref.ref(instance)
    del instance
    gc.collect()
    assert reference() is None and list_test_patches() == []


def test_restoring_a_copy_leaves_the_original_patched():
    instance = SimpleNamespace(limit=1)
    get_instance_patches(instance).set_attribute(instance, "limit", 2)
    for instance_copy in (copy.deepcopy(instance), pickle.loads(pickle.dumps(instance))):
        restore_instance_patches(instance_copy)
    assert instance.limit == 2
    restore_instance_patches(instance)
    assert vars(instance) == {"limit": 1}
