"""For the tests that start a trainer in several processes, and for the scripts that they start."""

import json
import socket
import sys
from pathlib import Path

import torch.distributed as dist
from accelerate import DistributedType
from accelerate.state import AcceleratorState, PartialState


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return str(listener.getsockname()[1])


def torchrun(processes=2):
    options = f"--nproc_per_node {processes} --master_addr 127.0.0.1 --master_port {free_port()}"
    return [sys.executable, "-m", "torch.distributed.run", *options.split()]


def allow_fsdp_on_cpu():
    """accelerate shards only on GPUs, and would silently use DDP here. FSDP2 itself runs over gloo."""
    initialise = AcceleratorState.__init__

    def initialise_with_fsdp(state, *arguments, fsdp_plugin=None, **keywords):
        initialise(state, *arguments, fsdp_plugin=fsdp_plugin, **keywords)
        if fsdp_plugin is not None:
            state.fsdp_plugin = fsdp_plugin
            state.distributed_type = PartialState().distributed_type = DistributedType.FSDP

    AcceleratorState.__init__ = initialise_with_fsdp


def is_sharded(model):
    return all(hasattr(parameter, "full_tensor") for parameter in model.state_dict().values())


def assert_all_distinct(reports):
    """Over all processes and steps. The shortest samples can be equal by chance."""
    samples = [tuple(sample) for report in reports for call in report["drawn"] for sample in call]
    long_samples = [sample for sample in samples if len(sample) > 4]
    assert len(set(long_samples)) == len(long_samples) > len(samples) / 2


def write_report(folder, report):
    Path(folder, f"report-{dist.get_rank()}.json").write_text(json.dumps(report))


def read_reports(folder):
    """In rank order."""
    return [json.loads(path.read_text()) for path in sorted(folder.glob("report-*.json"))]
