"""One rank that connects to its peers, and prints what its sockets show. Its argument is `on_demand`."""

import json
import os
import resource
import sys
from datetime import timedelta

import psutil
import torch
import torch.distributed as dist

from distbench.runtime.groups import start_groups


def gloo_sockets():
    """The local address of each connection, apart from those of the store."""
    connections = [each for each in psutil.Process().net_connections() if each.raddr]
    store = int(os.environ["MASTER_PORT"])
    return [each.laddr.ip for each in connections if store not in (each.laddr.port, each.raddr.port)]


control = start_groups("gloo", 1, timedelta(seconds=200), on_demand=sys.argv[1] == "on_demand")
later = dist.new_group()  # as a device mesh makes them
seen = {"sockets": gloo_sockets(), "limits": resource.getrlimit(resource.RLIMIT_NOFILE)}
dist.barrier(control)
total = torch.tensor(dist.get_rank() + 1)
dist.all_reduce(total, group=later)
variables = {name: value for name, value in os.environ.items() if "GLOO" in name}
print(json.dumps(seen | {"total": total.item(), "variables": variables}), flush=True)
dist.barrier(control)
os._exit(0)
