"""Your own FSDP2 trainer actors and `RolloutWorkers` take turns on the same devices.

REINFORCE teaches a model to answer with digits. It uses GPUs if Ray has any, and else the CPU.
Usage: python examples/own_ray_trainers.py [MODEL] [--workers N] [--steps N] [--learning-rate R]
"""

import argparse
import tempfile

import ray
import torch
import torch.distributed as dist
from ray.util.placement_group import placement_group
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from transformers import AutoModelForCausalLM

from rollout import Group, RolloutWorkers, SamplingParams

QUESTIONS = ["Name a number.", "Pick a year.", "How many stars are there?", "Count the days."]


def reward(text: str) -> float:
    return sum(map(str.isdigit, text)) / max(1, len(text))


@ray.remote
class Trainer:
    def __init__(self, options: argparse.Namespace, rank: int, meeting_file: str, dtype: torch.dtype) -> None:
        self.device = "cuda" if torch.cuda.is_available() else "cpu"
        backend = "nccl" if self.device == "cuda" else "gloo"
        dist.init_process_group(backend, f"file://{meeting_file}", rank=rank, world_size=options.workers)
        torch.get_device_module(self.device).set_device(0)  # Ray shows each actor only its own GPU
        mesh = init_device_mesh(self.device, (options.workers,))
        self.model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
        # Compute in the engine's dtype. In fp32, updates that it rounds away would make this another policy.
        precision = MixedPrecisionPolicy(param_dtype=dtype, reduce_dtype=torch.float32)
        for module in (*self.model.model.layers, self.model):
            fully_shard(module, mesh=mesh, mp_policy=precision)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=options.learning_rate)

    def train(self, groups: list[Group]) -> float:
        """Returns the largest mean gap between a sample's log-probs and the trainer's own."""
        gap = 0.0
        for group in groups:
            rewards = torch.tensor([reward(sample.text) for sample in group.samples])
            for sample, advantage in zip(group.samples, rewards - rewards.mean(), strict=True):
                ids = torch.tensor(group.prompt_ids + sample.token_ids, device=self.device)
                start = len(group.prompt_ids)
                logits = self.model(ids[None, :-1]).logits[0, start - 1 :].float()
                logprobs = logits.log_softmax(-1).gather(1, ids[start:, None])[:, 0]
                (-advantage.item() * logprobs.mean()).backward()
                gap = max(gap, (logprobs.detach().cpu() - torch.tensor(sample.logprobs)).abs().mean().item())
        self.optimizer.step()
        self.optimizer.zero_grad()
        torch.cuda.empty_cache()  # the engine is another process, and needs the memory back
        return gap


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--workers", type=int, default=1)
parser.add_argument("--steps", type=int, default=8)
parser.add_argument("--learning-rate", type=float, default=3e-5)
options = parser.parse_args()

ray.init(include_dashboard=False)
gpus = 1 if ray.cluster_resources().get("GPU") else 0
# On one node, so that the trainers can meet in a file.
bundles = placement_group([{"CPU": 1, "GPU": gpus}] * options.workers, strategy="STRICT_PACK")
prompts = [[{"role": "user", "content": question}] for question in QUESTIONS] * options.workers

with (
    tempfile.TemporaryDirectory() as folder,
    RolloutWorkers(
        options.model,
        workers=options.workers,
        placement_group=bundles,
        max_model_len=256,
        gpu_memory_utilization=0.5,
    ) as workers,
):
    workers.sleep(level=2)
    trainers = [
        Trainer.options(
            num_cpus=1, num_gpus=gpus / 2, scheduling_strategy=PlacementGroupSchedulingStrategy(bundles, rank)
        ).remote(options, rank, f"{folder}/meeting", workers.dtype)
        for rank in range(options.workers)
    ]
    for step in range(options.steps):
        workers.wake_up(tags=["weights"])
        workers.update_weights_from(trainers, lambda trainer: trainer.model.named_parameters())
        workers.wake_up(tags=["kv_cache"])  # a large trainer would first move to the host
        groups = workers.generate(prompts, SamplingParams(n=8, max_tokens=12, seed=step))
        workers.sleep(level=2)

        # FSDP needs the same number of passes on every rank.
        shares = [groups[rank :: options.workers] for rank in range(options.workers)]
        gaps = ray.get([trainer.train.remote(share) for trainer, share in zip(trainers, shares, strict=True)])
        rewards = [reward(sample.text) for group in groups for sample in group.samples]
        print(f"step {step}  reward {sum(rewards) / len(rewards):.3f}  log-prob gap {max(gaps):.1e}")
