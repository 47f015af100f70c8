"""The `vcllm-comm` command, for `torchrun -m vcllm_comm`."""

from .cli import main

raise SystemExit(main())
