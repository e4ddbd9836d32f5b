"""A Ray cluster of two nodes on this machine's loopback, which lives until its input is closed.

`ray start --address` is not an option: it only joins a cluster that listens on the network.
"""

import json
import sys

from ray.cluster_utils import Cluster

if __name__ == "__main__":
    node = {"num_cpus": 1, "object_store_memory": 2**27, "dashboard_agent_listen_port": 0}
    cluster = Cluster()
    head = cluster.add_node(**node, include_dashboard=True, dashboard_port=0)
    try:
        cluster.add_node(**node)
        print(json.dumps({"address": cluster.address, "dashboard": head.webui_url}), flush=True)
        sys.stdin.read()
    finally:
        cluster.shutdown()
