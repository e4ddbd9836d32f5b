"""Checks that another process can read this one's buckets. Run as a module, it is that process."""

import json
import subprocess
import sys
from collections.abc import Iterator

import torch

from rollout.doctor.findings import Finding, judged
from rollout.memory.shared import MemoryHandle
from rollout.weights.transport import WeightSender

COUNT = 1000
REMEDIES = {
    "cuda": "Start the container with --ipc=host --pid=host. Until then, syncs use slower shared memory.",
    "cpu": "Mount /proc, and let processes of one user read each other's /proc/PID/fd.",
}


def check_sharing(device: torch.device) -> Iterator[Finding]:
    name = "CUDA IPC" if device.type == "cuda" else "shared memory"
    sender = WeightSender(COUNT * 4, device)
    list(sender.fill([("ramp", torch.arange(COUNT))], torch.int32))
    handle = sender.handle
    request = [handle.size, handle.cuda_ipc and handle.cuda_ipc.hex(), handle.shared_memory, str(device)]
    peer = subprocess.run(
        [sys.executable, "-m", __name__, json.dumps(request)], capture_output=True, text=True, timeout=300
    )
    passed = peer.stdout.split()[-1:] == [str(sum(range(COUNT)))]
    failure = peer.stderr.strip().rpartition("\n")[2] or "another process read wrong values"
    yield judged(
        name, passed, "another process read the bucket" if passed else failure, REMEDIES[device.type]
    )


if __name__ == "__main__":
    size, cuda_ipc, shared_memory, where = json.loads(sys.argv[1])
    buckets = MemoryHandle(size, cuda_ipc and bytes.fromhex(cuda_ipc), shared_memory).open(
        torch.device(where)
    )
    print(int(buckets.view(torch.int32)[:COUNT].sum()))
