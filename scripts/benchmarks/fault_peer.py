"""The fault benchmark's model, and its peer: torchft's Manager and DiLoCo, with short timeouts."""

import signal
import time
from collections.abc import Callable
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

WIDTH = 256
_TIMEOUT = timedelta(seconds=10)
_JOIN_TIMEOUT_MS = 5000


def create_model(seed: int) -> tuple[nn.Module, torch.optim.Optimizer]:
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH))
    return model, torch.optim.Adam(model.parameters(), 2e-3)


def train_step(model: nn.Module, optimizer: torch.optim.Optimizer) -> float:
    inputs = torch.randn(64, WIDTH)
    optimizer.zero_grad()
    loss = (model(inputs) - inputs.roll(1, 1)).square().mean()
    loss.backward()
    optimizer.step()
    return loss.item()


def run_lighthouse(_report: Callable[..., None], address: str) -> None:
    from torchft.coordination import LighthouseServer

    server = LighthouseServer(address, 2, _JOIN_TIMEOUT_MS)
    signal.pause()
    server.shutdown()


def train_machine(
    report: Callable[..., None], address: str, stop_file: Path, seed: int, step_seconds: float
) -> None:
    from torchft import Manager, ProcessGroupGloo
    from torchft.local_sgd import DiLoCo

    model, inner = create_model(seed)
    outer = torch.optim.SGD(model.parameters(), 0.7, 0.4, nesterov=True)

    def load_state(state: dict[str, Any]) -> None:
        model.load_state_dict(state["model"])
        inner.load_state_dict(state["inner"])

    def save_state() -> dict[str, Any]:
        return {"model": model.state_dict(), "inner": inner.state_dict()}

    store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    manager = Manager(
        ProcessGroupGloo(_TIMEOUT), load_state, save_state,
        min_replica_size=2, use_async_quorum=False, timeout=_TIMEOUT, rank=0, world_size=1,
        store_addr="127.0.0.1", store_port=store.port, lighthouse_addr=f"http://{address}",
        replica_id=str(seed), hostname="127.0.0.1",
    )  # fmt: skip
    with DiLoCo(manager, [model], inner, outer, sync_every=10):
        machine_count = sync_count = 0
        while not stop_file.exists():
            loss = train_step(model, inner)
            if manager.current_step() > sync_count:
                machine_count = manager.num_participants()
                sync_count = manager.current_step()
            report(step=10 * sync_count, loss=loss, machines=machine_count)
            time.sleep(step_seconds)
