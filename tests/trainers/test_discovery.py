"""Finding optimizers and schedulers that a script does not pass."""

import copy
import gc

import torch
from torch import nn
from torch.optim import SGD, Adam
from torch.optim.lr_scheduler import StepLR

from support.ranks import run_ranks
from vcllm_comm.methods import discovery


def test_search_finds_only_the_optimizers_and_schedulers_of_the_given_parameters():
    model, other_model = nn.Linear(2, 2), nn.Linear(2, 2)
    sgd, adam, unrelated = SGD([model.weight]), Adam([model.bias]), SGD(other_model.parameters())
    schedulers = [StepLR(optimizer, 1) for optimizer in (sgd, adam, unrelated)]
    uninitialized = SGD.__new__(SGD)
    parameter_ids = {*map(id, model.parameters())}
    assert uninitialized in discovery.find_instances(SGD)
    assert set(discovery.find_optimizers(parameter_ids)) == {sgd, adam}
    assert discovery.find_optimizers(parameter_ids, lambda cls: cls is Adam) == [adam]
    assert discovery.find_schedulers([sgd]) == schedulers[:1]
    model_copy, sgd_copy = copy.deepcopy((model, sgd))
    assert discovery.find_optimizers({id(model_copy.weight)}) == [sgd_copy]


def track_frozen_optimizers():
    list_optimizers = discovery.track_new_optimizers()
    optimizers = [cls(nn.Linear(2, 2).parameters()) for cls in (SGD, Adam, SGD, Adam)]
    del optimizers[1]
    gc.collect()
    gc.freeze()
    assert list_optimizers() == optimizers


def test_tracked_optimizers_keep_creation_order_after_gc_freeze():
    run_ranks(track_frozen_optimizers, 1)


def test_step_hook_is_removed_on_request_or_with_its_owner():
    optimizer, calls = SGD([torch.zeros(1, requires_grad=True)]), []
    first_owner, second_owner = nn.Identity(), nn.Identity()
    remove_hook = discovery.watch_optimizer_steps(first_owner, lambda *_: calls.append("first"))
    discovery.watch_optimizer_steps(second_owner, lambda *_: calls.append("second"))
    optimizer.step()
    remove_hook()
    optimizer.step()
    del second_owner
    optimizer.step()
    assert calls == ["first", "second", "second"]
