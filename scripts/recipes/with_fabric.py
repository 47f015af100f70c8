"""torchrun --standalone --nproc-per-node 2 scripts/recipes/with_fabric.py"""

import os
from itertools import islice

import lightning
import task

import vcllm_comm

fabric = lightning.Fabric(strategy="ddp", devices=int(os.environ["LOCAL_WORLD_SIZE"]))
fabric.launch()
module = task.Model()
model, optimizer = fabric.setup(module, task.create_optimizer(module))

scaler = getattr(fabric.strategy.precision, "scaler", None)
state = vcllm_comm.register(model, bits=2, grad_scaler=scaler)

for batch in islice(fabric.setup_dataloaders(task.create_loader()), task.STEPS):
    optimizer.zero_grad()
    fabric.backward(model(**batch)["loss"])
    optimizer.step()
task.print_report(module, state)
