"""`vcllm-comm coordinator`: the rendezvous server of a run whose machines join and leave."""

import argparse
from contextlib import suppress
from typing import Any

from ..network.heartbeat import CoordinatorServer, Token


def add_command(commands: Any) -> None:
    parser = commands.add_parser("coordinator", help="let machines find each other, join and leave")
    parser.add_argument("--bind", required=True, metavar="HOST:PORT", help="where to listen")
    parser.set_defaults(run=run_coordinator)


def run_coordinator(arguments: argparse.Namespace) -> int:
    with CoordinatorServer(arguments.bind, Token()) as server, suppress(KeyboardInterrupt):
        print(f"The coordinator listens on {arguments.bind}. Stop it with Ctrl-C.", flush=True)
        server.serve_forever()
    return 0
