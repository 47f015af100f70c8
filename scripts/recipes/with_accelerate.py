"""torchrun --standalone --nproc-per-node 2 scripts/recipes/with_accelerate.py"""

from itertools import islice

import accelerate
import task

import vcllm_comm

accelerator = accelerate.Accelerator(cpu=task.ON_CPU)
module = task.Model()
model, optimizer, batches = accelerator.prepare(
    module, task.create_optimizer(module), task.create_loader()
)

state = vcllm_comm.accelerate.register(accelerator, model, bits=2)

for batch in islice(batches, task.STEPS):
    optimizer.zero_grad()
    accelerator.backward(model(**batch)["loss"])
    optimizer.step()
task.print_report(module, state)
accelerator.end_training()
