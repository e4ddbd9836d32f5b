"""Packs samples into micro-batches: one row of tokens each, with no padding."""

from dataclasses import dataclass

import numpy as np
import torch

from rollout.episodes.trajectory import TOKEN, Score, Trajectory
from rollout.training.packing import Packing
from rollout.training.routing import Replay

PROBE_TOKENS = 32


@dataclass
class MicroBatch:
    input_ids: torch.Tensor
    positions: torch.Tensor
    packing: Packing
    sample_lengths: list[int]
    rewards: list[float]
    step: int
    replay: Replay | None
    """None leaves the choice of experts to the routers."""
    # The rest have one entry for each target.
    predicting: torch.Tensor
    """Indices into `input_ids`."""
    targets: torch.Tensor
    rollout_logprobs: torch.Tensor
    advantages: torch.Tensor
    ages: torch.Tensor
    """How many updates ago it was drawn."""
    old_logprobs: torch.Tensor | None = None
    reference_logprobs: torch.Tensor | None = None
    teacher_logprobs: torch.Tensor | None = None
    old_values: torch.Tensor | None = None
    returns: torch.Tensor | None = None
    # How its passes are made.
    learns: bool = True
    """False if it is known to add nothing to the gradient."""
    recomputed_layers: int = 0
    """The first so many keep only their input for the backward pass."""
    keeps_logits: bool = False

    def keep_as_old(self, logprobs: torch.Tensor, log_masses: torch.Tensor) -> None:
        """The engine's log-probs are over all ids, and are normalised over the same ones as these."""
        self.old_logprobs = logprobs.detach()
        self.rollout_logprobs = self.rollout_logprobs - log_masses

    def by_sample(self, values: torch.Tensor) -> list[torch.Tensor]:
        return list(values.cpu().split(self.sample_lengths)) if self.sample_lengths else []


def short_probe(trajectories: list[Trajectory], device: torch.device) -> MicroBatch:
    """The start of one prompt and a token after it: enough to see that a network still works."""
    probes = []
    for trajectory in trajectories[:1]:
        token = np.zeros(1, TOKEN)
        token["token_ids"], token["loss_mask"] = trajectory.prompt_ids[0], True
        probes.append(Trajectory(trajectory.prompt_ids[:PROBE_TOKENS], 1, token, score=Score(0.0, {})))
    return collate(probes, 0, device)


def input_length(trajectory: Trajectory) -> int:
    """The last token is only ever a target."""
    return len(trajectory.prompt_ids) + len(trajectory.tokens) - 1


def _share_a_prompt(first: Trajectory, second: Trajectory) -> bool:
    """Whether one pass over it serves both."""
    if not np.array_equal(first.prompt_ids, second.prompt_ids):
        return False
    if first.experts is None or second.experts is None:
        return first.experts is second.experts
    length = len(first.prompt_ids)
    return np.array_equal(first.experts[:length], second.experts[:length])


def pack(
    trajectories: list[Trajectory], token_budget: int, prompts_once: bool = False
) -> list[list[Trajectory]]:
    """In order, so that a prompt's samples stay together. Where keys are gathered, each counts whole."""
    packs: list[list[Trajectory]] = []
    room = 0
    for trajectory in trajectories:
        tokens = input_length(trajectory)
        if prompts_once and packs and _share_a_prompt(trajectory, packs[-1][-1]):
            tokens -= len(trajectory.prompt_ids)
        if tokens > room:
            packs.append([])
            room, tokens = token_budget, input_length(trajectory)
        packs[-1].append(trajectory)
        room -= tokens
    return packs


def collate(trajectories: list[Trajectory], weight_version: int, device: torch.device) -> MicroBatch:
    """With no trajectories: a batch with no targets, for a rank that must keep step with the others."""
    input_ids: list[int] = [] if trajectories else [0]
    positions = list(input_ids)
    runs = [] if trajectories else [(range(0), range(1))]
    predicting: list[int] = []
    experts: list[np.ndarray] = []
    prompt_places = range(0)
    for number, trajectory in enumerate(trajectories):
        first, prompt = len(input_ids), trajectory.prompt_ids
        borrows_prompt = number > 0 and _share_a_prompt(trajectory, trajectories[number - 1])
        if trajectory.experts is not None:
            experts.append(trajectory.experts[len(prompt) if borrows_prompt else 0 :])
        if not borrows_prompt:
            prompt_places = range(first, first + len(prompt))
            input_ids += prompt.tolist()
            positions += range(len(prompt))
        own_start = len(input_ids)
        input_ids += trajectory.tokens["token_ids"][:-1].tolist()
        positions += range(len(prompt), input_length(trajectory))
        if run := range(first, len(input_ids)):
            runs.append((prompt_places if borrows_prompt else range(0), run))
        previous_places = np.array([prompt_places[-1], *range(own_start, len(input_ids))])
        predicting += previous_places[trajectory.tokens["loss_mask"]].tolist()

    drawn = [trajectory.tokens[trajectory.tokens["loss_mask"]] for trajectory in trajectories]
    lengths, targets = [len(tokens) for tokens in drawn], np.concatenate([np.empty(0, TOKEN), *drawn])
    advantages = np.repeat([trajectory.advantage for trajectory in trajectories], lengths)

    def tensor(values: list[int] | np.ndarray, dtype: torch.dtype = torch.long) -> torch.Tensor:
        return torch.from_numpy(np.array(values)).to(device, dtype)

    return MicroBatch(
        input_ids=tensor(input_ids),
        positions=tensor(positions),
        packing=Packing(runs, device),
        sample_lengths=lengths,
        rewards=[trajectory.reward for trajectory in trajectories],
        step=weight_version + 1,
        replay=Replay.of(experts, device) if experts else None,
        predicting=tensor(predicting),
        targets=tensor(targets["token_ids"]),
        rollout_logprobs=tensor(targets["logprobs"], torch.float32),
        advantages=tensor(advantages, torch.float32),
        ages=tensor(weight_version - targets["weight_versions"]),
    )
