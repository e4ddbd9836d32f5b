"""A Ray node with two GPUs on this machine's loopback, which lives until its input is closed."""

import sys

from ray.cluster_utils import Cluster

if __name__ == "__main__":
    cluster = Cluster()
    node = {"num_cpus": 12, "num_gpus": 2, "object_store_memory": 2**29, "dashboard_agent_listen_port": 0}
    cluster.add_node(**node, include_dashboard=False)
    try:
        print(cluster.address, flush=True)
        sys.stdin.read()
    finally:
        cluster.shutdown()
