"""Stalls, step rate, recovery and a soak test, for machines that fail and join a coordinator.

Each machine is a process on a private loopback, and sleeps in each step to simulate computation.
"""

import argparse
import random
import signal
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Sequence
from itertools import pairwise
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

import vcllm_comm
from benchmarks import fault_peer
from support import network
from support.elastic import Cluster, Process
from vcllm_comm.network.validation import compute_checksums

STEP_SECONDS = 0.1
MACHINE_COUNT = 4
_FAULT_WEIGHTS = {"kill": 10, "pause": 6, "freeze": 1, "coordinator": 2}
_FREEZE_SECONDS = 11


def train_machine(
    report: Callable[..., None], address: str, stop_file: Path, seed: int, step_seconds: float
) -> None:
    model, optimizer = fault_peer.create_model(seed)
    state = vcllm_comm.register(model, optimizer=optimizer, local_steps=10, coordinator=address)
    while not stop_file.exists():
        loss = fault_peer.train_step(model, optimizer)
        stats = state.stats()
        report(step=state.step, loss=loss, machines=stats.machines, received=stats.bytes_received)
        time.sleep(step_seconds)
    state.synchronize()
    report(checksums=compute_checksums(p.data for p in model.parameters()), step=state.step)
    state.close()


class ElasticRun:
    def __init__(self, cluster: Cluster, train_function: Callable[..., None]) -> None:
        self.cluster = cluster
        self.machines: list[Process] = []
        self._train_function = train_function
        self._stop_file = cluster.directory / "stop"
        for _ in range(MACHINE_COUNT):
            self.add_machine()
        self.wait_for_full_group()

    def add_machine(self, step_seconds: float = STEP_SECONDS) -> None:
        seed = len(self.cluster.processes)
        machine = self.cluster.start_process(
            self._train_function, self._stop_file, seed, step_seconds
        )
        self.machines.append(machine)

    def wait_for_full_group(self) -> None:
        for machine in self.machines:
            machine.wait_for_row(lambda row: row["machines"] == len(self.machines))

    def measure_stall(self, inject_fault: Callable[[], None], peers: Sequence[Process]) -> float:
        """Return the longest extra time between two steps of `peers`, until the group re-forms."""
        starts = [len(peer.rows) - 1 for peer in peers]
        inject_fault()
        self.wait_for_full_group()
        intervals = [
            later["at"] - earlier["at"]
            for peer, start in zip(peers, starts, strict=True)
            for earlier, later in pairwise(peer.rows[start:])
        ]
        return max(intervals) - STEP_SECONDS

    def measure_step_rate(self, seconds: float = 8) -> float:
        steps_before = len(self.machines[0].rows)
        time.sleep(seconds)
        return (len(self.machines[0].rows) - steps_before) / seconds

    def stop_and_compare(self) -> bool:
        """Stop training, and return whether all machines exited cleanly with equal weights."""
        self._stop_file.touch()
        checksums = [m.rows[-1]["checksums"] for m in self.machines if m.wait_for_exit() == 0]
        return len(checksums) == len(self.machines) and all(c == checksums[0] for c in checksums)


def measure_single_faults(run: ElasticRun) -> Process:
    """Kill one machine, add a slow one and freeze one. Return the one that is still frozen."""
    machines = run.machines
    baseline_rate = run.measure_step_rate()
    killed = run.measure_stall(lambda: machines.pop(0).send_signal(signal.SIGKILL), machines[1:])
    joined = run.measure_stall(lambda: run.add_machine(3 * STEP_SECONDS), [*machines])
    relative_rate = run.measure_step_rate() / baseline_rate
    print(f"Step rate beside a machine a third as fast: {relative_rate:.0%}")
    frozen_machine = machines.pop(1)
    frozen = run.measure_stall(lambda: frozen_machine.send_signal(signal.SIGSTOP), machines)
    print(f"Longest stall: killed {killed:.1f} s, frozen {frozen:.1f} s, joining {joined:.1f} s")
    return frozen_machine


def measure_recovery(run: ElasticRun, frozen_machine: Process) -> None:
    before = frozen_machine.rows[-1]
    run.machines[0].wait_for_row(lambda row: row["step"] > before["step"] + 70)
    frozen_machine.send_signal(signal.SIGCONT)
    after = frozen_machine.wait_for_row(lambda row: row["step"] > before["step"] + 70)
    round_count = (after["step"] - before["step"]) / 10
    size = (after["received"] - before["received"]) / 2 / fault_peer.WIDTH**2
    print(f"After missing {round_count:.0f} rounds, it received {size:.1f} bytes per parameter")
    run.machines.append(frozen_machine)
    run.wait_for_full_group()


def run_soak(run: ElasticRun, fault_count: int, seed: int) -> None:
    """A fault may overlap the previous one's recovery, but some machine always has the weights."""
    rng = random.Random(seed)
    injected = Counter[str]()
    for _ in range(fault_count):
        time.sleep(rng.uniform(0, 1))
        (fault,) = rng.choices(list(_FAULT_WEIGHTS), list(_FAULT_WEIGHTS.values()))
        injected[fault] += 1
        target = rng.choice(run.machines)
        if fault == "coordinator":
            run.cluster.restart_coordinator(rng.uniform(0, 2))
        elif fault == "kill":
            target.send_signal(signal.SIGKILL)
            run.machines.remove(target)
            run.add_machine()
        else:
            target.send_signal(signal.SIGSTOP)
            time.sleep(rng.uniform(0, 3) + (_FREEZE_SECONDS if fault == "freeze" else 0))
            target.send_signal(signal.SIGCONT)
        if rng.random() < 0.5 or sum(bool(machine.rows) for machine in run.machines) < 2:
            run.wait_for_full_group()
    run.wait_for_full_group()
    new_machines = run.cluster.processes[1 + MACHINE_COUNT :]
    max_loss = max((m.rows[0]["loss"] for m in new_machines if m.rows), default=0)
    print(f"Survived {dict(injected)}. Highest first loss of a new machine: {max_loss:.3f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=200, help="in the soak; default: 200")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--megabits", type=float, help="a limit for all machines' traffic together")
    parser.add_argument("--torchft", action="store_true", help="time torchft's DiLoCo instead")
    arguments = parser.parse_args()
    network.unshare_network()
    network.limit_bandwidth(arguments.megabits, "lo")
    directory = Path(tempfile.mkdtemp(prefix="vcllm-faults-"))
    print(f"Each process logs in {directory}.")
    if arguments.torchft:
        with Cluster(directory, fault_peer.run_lighthouse) as cluster:
            measure_single_faults(ElasticRun(cluster, fault_peer.train_machine))
        return
    with Cluster(directory) as cluster:
        run = ElasticRun(cluster, train_machine)
        measure_recovery(run, measure_single_faults(run))
        run_soak(run, arguments.faults, arguments.seed)
        if not run.stop_and_compare():
            raise SystemExit("The machines did not end with equal weights.")
    print("All ended with equal weights.")


if __name__ == "__main__":
    main()
