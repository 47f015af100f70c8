"""Each private name of another library is checked at set-up, so a rename raises a clear error."""

import ast
from unittest import mock

import pytest
from torch.distributed._composable.replicate import replicate
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import vcllm_comm
from helpers import ROOT, create_hooked_model, create_mlp
from support.ranks import run_ranks
from vcllm_comm.compat import private
from vcllm_comm.trainers import lightning_callback

# These are Python's, and documented.
PUBLIC = {"_asdict", "_current_frames", "_exit", "_fields", "_getframe", "_replace"}
# These raise ConfigError if the name in their arguments is missing.
CHECKED_CALLS = {"get_required_attribute", "set_attribute", "surround_method", "wrap_method"}


def collect_private_names():
    """Return the private names read from other objects, and the names defined or checked here."""
    used, known = set(), {"_vcllm", "_vcllm_models"}
    trees = [ast.parse(path.read_text()) for path in ROOT.glob("vcllm_comm/**/*.py")]
    for node in (node for tree in trees for node in ast.walk(tree)):
        if isinstance(node, ast.Attribute):
            is_self_attribute = getattr(node.value, "id", "") in ("self", "cls")
            (known if is_self_attribute else used).add(node.attr)
        elif isinstance(node, ast.FunctionDef):
            known.add(node.name)
        elif isinstance(node, ast.Call):
            texts = {argument.value for argument in node.args if isinstance(argument, ast.Constant)}
            function = getattr(node.func, "id", getattr(node.func, "attr", ""))
            if function in ("getattr", "hasattr"):
                used |= {text for text in texts if isinstance(text, str)}
            elif function in CHECKED_CALLS:
                known |= texts
    return {name for name in used if name.startswith("_") and not name.endswith("__")}, known


def test_every_private_name_is_listed_or_read_through_a_check():
    used, known = collect_private_names()
    lists = (names for owners in private.NAMES.values() for names in owners.values())
    listed = set(" ".join(lists).split())
    listed |= {*lightning_callback._PRIVATE_ATTRIBUTES.values()}
    unchecked_names = used - listed - known - PUBLIC
    assert len(used & listed) > 40 and not unchecked_names


def require_each_feature():
    sharded, replicated = fully_shard(create_mlp()), replicate(create_mlp())
    state = sharded._get_fsdp_state()
    (group,) = vcllm_comm.compat.fsdp._get_param_groups(sharded)
    instances = [DistributedDataParallel(create_mlp()), replicate.state(replicated)]
    instances += [state, state._state_ctx, group, *group.fsdp_params]
    for feature, names_by_path in private.NAMES.items():
        private.require_names(feature, *instances)
        for path, names in names_by_path.items():
            with (
                mock.patch.dict(names_by_path, {path: f"{names} _renamed"}),
                pytest.raises(vcllm_comm.ConfigError, match=r"has no .*\._renamed, which.*Install"),
            ):
                private.require_names(feature, *instances)


def test_installed_releases_have_every_listed_name():
    run_ranks(require_each_feature, 1)


def register_without_names():
    from torch.distributed.fsdp._fully_shard._fsdp_state import FSDPState

    model = fully_shard(create_mlp())
    (group,) = vcllm_comm.compat.fsdp._get_param_groups(model)
    for owner, name in [
        (FSDPState, "_root_post_backward_final_callback"),
        (group, "_all_gather_comm"),
        (group.fsdp_params[0], "_orig_size"),
        (DistributedDataParallel, "_update_process_group"),
    ]:
        original = vars(owner)[name]
        delattr(owner, name)
        with pytest.raises(vcllm_comm.ConfigError, match=f"torch .* has no .*{name}"):
            if "group" in name:
                create_hooked_model(create_mlp())
            else:
                vcllm_comm.register(model)
        setattr(owner, name, original)


def test_missing_name_raises_at_registration():
    run_ranks(register_without_names, 2)
