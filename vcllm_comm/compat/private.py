"""Lists the private names that vcllm-comm uses, and checks them before a feature is set up.

A name that is read through `get_required_attribute` is checked there, and is not listed.
"""

import pkgutil
import sys
from types import ModuleType
from typing import Any

from ..errors import ConfigError

TESTED_VERSIONS = {
    "accelerate": "1.16",
    "deepspeed": "0.19.6 or 0.20.4",
    "lightning": "2.6",
    "pytorch_lightning": "2.6",
    "torch": "2.16",
    "transformers": "5.27",
}

_FULLY_SHARD = "torch.distributed.fsdp._fully_shard"

NAMES = {
    "distributed": {
        "threading": "_register_atexit",
        "torch": "_C _utils _foreach_add_ _foreach_copy_ _foreach_mul_ _foreach_norm",
        "torch._C": "_current_graph_task_id",
        "torch._utils": "_take_tensors _flatten_dense_tensors _unflatten_dense_tensors",
        "torch.autograd:Variable": "_execution_engine",
        "torch.autograd.profiler": "_is_profiler_enabled",
        "torch.distributed": "_broadcast_coalesced _register_comm_hook",
        "torch.distributed.distributed_c10d": "_world",
        "torch.distributed:ProcessGroupGloo": "_Options",
        "torch.distributed:ProcessGroupGloo._Options": "_devices _threads _timeout",
        "torch:Tensor": "_values _version",
    },
    "DDP": {
        "torch.nn.parallel:DistributedDataParallel": "_build_params_for_reducer _comm_hooks "
        "_delay_all_reduce_params _get_ddp_logging_data _join_config _pre_forward "
        "_update_process_group _use_python_reducer",
        "torch.distributed:Reducer": "_get_zeros_like_grad_buckets",
    },
    "replicate": {
        "torch.distributed._composable.replicate:_ReplicateState": "_init_args _init_kwargs",
    },
    "FSDP2": {
        f"{_FULLY_SHARD}:FSDPModule": "_get_fsdp_state set_custom_all_reduce",
    },
    "FSDP2 state": {
        f"{_FULLY_SHARD}._fsdp_state:FSDPState": "_fsdp_param_groups _is_root "
        "_root_post_backward_final_callback _root_pre_forward _state_ctx "
        "wait_for_gradient_reduction",
        f"{_FULLY_SHARD}._fsdp_state:FSDPStateContext": "manual_backward_finalization_active",
    },
    "FSDP2 group": {
        f"{_FULLY_SHARD}._fsdp_param_group:FSDPParamGroup": "_all_gather_comm _all_reduce_comm "
        "_all_reduce_hook _reduce_scatter_comm _take_unsharded_grads_to_reduce "
        "_wait_for_post_backward device fsdp_params gradient_divide_factor mesh_info",
        f"{_FULLY_SHARD}._fsdp_param:FSDPParam": "_module_info _orig_size fsdp_placement mp_policy "
        "padded_sharded_param_size sharded_grad_dtype sharded_param sharded_size",
        "torch.distributed.tensor:DTensor": "_local_tensor __create_chunk_list__",
    },
    "pipelines": {
        "torch.distributed.pipelining:PipelineStage": "has_backward backward_one_chunk "
        "forward_one_chunk get_bwd_recv_ops get_bwd_send_ops get_fwd_recv_ops get_fwd_send_ops",
    },
    "packed models": {
        "torch._C": "DisableTorchFunctionSubclass",
        "torch.nn:Module": "_apply _load_from_state_dict _save_to_state_dict",
        "torch.utils._pytree": "tree_map_only",
        "torch:ops.aten.detach.default": "_schema",
        "torch:Tensor": "_make_wrapper_subclass",
        "transformers:PreTrainedModel": "_from_config _get_dtype_plan",
    },
}
"""By feature and then by owner. An instance attribute is checked on an instance of its class."""


def require_names(feature: str, *instances: object) -> None:
    """Raise ConfigError unless the feature's names exist on their owners or these `instances`."""
    for path, names in NAMES[feature].items():
        owner = resolve_path(path)
        matching = [
            item for item in instances if isinstance(owner, type) and isinstance(item, owner)
        ]
        for target in matching or [owner]:
            for name in names.split():
                get_required_attribute(target, name)


def resolve_path(path: str) -> Any:
    """Return the module, or with a colon the class, at this path."""
    try:
        return pkgutil.resolve_name(path)
    except (ImportError, AttributeError) as error:
        dotted_path = path.replace(":", ".")
        raise create_missing_name_error(dotted_path.partition(".")[0], dotted_path) from error


def get_required_attribute(owner: Any, name: str) -> Any:
    """Like `getattr`, but raise a ConfigError that names the tested version of the package."""
    try:
        return getattr(owner, name)
    except AttributeError:
        cls: Any = owner if isinstance(owner, type | ModuleType) else type(owner)
        module_names = [base.__module__ for base in getattr(cls, "__mro__", ())] or [cls.__name__]
        packages = [module_name.partition(".")[0] for module_name in module_names]
        package = next((package for package in packages if package in TESTED_VERSIONS), packages[0])
        raise create_missing_name_error(package, f"{cls.__name__}.{name}") from None


def create_missing_name_error(package: str, name: str) -> ConfigError:
    version = getattr(sys.modules.get(package), "__version__", "")
    tested_version = TESTED_VERSIONS.get(package, "in an earlier release")
    return ConfigError(
        f"{package} {version} has no {name}, which vcllm-comm needs. "
        f"Install {package} {tested_version}, or upgrade vcllm-comm."
    )
