import random
from dataclasses import dataclass

import pytest
import torch
import torch.distributed as dist

from rollout import RolloutError, Sample, TokenSequence
from rollout.cli.settings import load_config
from rollout.config import TrainConfig
from rollout.controller.learning import learn
from rollout.controller.planning import plan_step
from rollout.engine.sizing import choose_device
from rollout.policy.in_process import InProcess
from rollout.policy.learner import Learner
from rollout.training import networks
from tests.models import random_prompts, reference_logprobs
from tests.training.formulas import ScoredSample

RATE = 1e-3


@dataclass(frozen=True)
class ScoredGroup:
    prompt_ids: list[int]
    samples: list[Sample]
    rewards: list[float]


class LocalPolicy(Learner):
    """`Policy`'s training calls on one rank in this process, and `rollout train`'s step over them."""

    def __init__(self, config, device, ranks_class=InProcess):
        ranks = ranks_class(config, choose_device(device))
        super().__init__(config, ranks)
        self.rank, self.trainer = ranks.rank, ranks.rank.policy

    def train(self, groups):
        return train_on(self, groups)

    def settled(self):
        """The rank, once it has kept or undone the last step."""
        self._catch_up()
        return self.rank

    def named_weights(self):
        return self.settled().named_weights()

    def leave_and_return(self):
        """As around a generation."""
        rank = self.settled()
        self._forget_gradients()
        if self.config.trainer.offload is False:
            return rank.stay()
        rank.offload()
        rank.reload()


class InEveryProcess(InProcess):
    def call_ranks(self, method, arguments):
        try:
            own = method(self.rank, *arguments[dist.get_rank()])
        except RolloutError as error:
            own = error
        results = [None] * len(arguments)
        dist.all_gather_object(results, own)
        for result in results:
            if isinstance(result, RolloutError):
                raise result
        return results


class SpreadPolicy(LocalPolicy):
    """Each process of torch.distributed holds one rank, and all make the same calls with all the groups."""

    def __init__(self, settings, device="cpu"):
        config = load_config("train", TrainConfig, [*settings, f"workers={dist.get_world_size()}"])
        super().__init__(config, device, InEveryProcess)

    def save(self, folder):
        """Straight into the folder, as each process would stage its own."""
        self.settled().save(folder, weights_only=False)


def episodes_of(groups, version=0):
    return [
        [
            ScoredSample.of(
                TokenSequence.from_sample(group.prompt_ids, sample, weight_versions=version), reward
            )
            for sample, reward in zip(group.samples, group.rewards, strict=True)
        ]
        for group in groups
    ]


def train_on(policy, groups, age=0):
    """A step on groups that the weights of `age` steps ago drew."""
    episodes = episodes_of(groups, policy.version - age)
    minibatches, rewards, metrics = plan_step(episodes, policy.config.algorithm, policy.version + 1)
    return metrics | learn(policy, minibatches, rewards)


@pytest.fixture
def build(tiny, device, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "lo")
    dist.init_process_group(
        "nccl" if device == "cuda" else "gloo", store=dist.HashStore(), rank=0, world_size=1
    )

    def trainer(*overrides):
        settings = [f"model.path={tiny()}", "model.dtype=float32", f"trainer.learning_rate={RATE}"]
        settings += ["sampling.max_tokens=12", "trainer.micro_batch_tokens=60", *overrides]
        return LocalPolicy(load_config("train", TrainConfig, settings), device)

    yield trainer
    dist.destroy_process_group()


@pytest.fixture
def fused_dtype(device, monkeypatch):
    """On a CPU the fused kernels are interpreted, in float32."""
    if device == "cuda":
        return "bfloat16"
    if torch.cuda.is_available():
        pytest.skip("kernels are interpreted only where there is no GPU")
    fuse_on_the_cpu(monkeypatch)
    return "float32"


def fuse_on_the_cpu(monkeypatch):
    monkeypatch.setattr(networks, "choose_layers", lambda *_: (True, ""))
    interpret_products(monkeypatch)


def interpret_products(monkeypatch):
    for name in ("mm", "addmm"):  # only CUDA's take an out_dtype
        plain = getattr(torch, name)
        monkeypatch.setattr(
            torch, name, lambda *given, plain=plain, out_dtype=None, **rest: plain(*given, **rest)
        )


def groups_from(model, seed=0):
    rng, groups = random.Random(seed), []
    for prompt in random_prompts([1, 9, 20, 5], seed):
        responses = random_prompts([1, 12, rng.randrange(2, 12)], rng.random())
        samples = [
            Sample(each, reference_logprobs(model, prompt, each).tolist(), [0] * len(each), "", "stop")
            for each in responses
        ]
        groups.append(ScoredGroup(prompt, samples, [rng.random() for _ in samples]))
    return groups
