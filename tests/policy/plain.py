"""Each loss in plain autograd, one sequence at a time, and a trainer of that kind."""

import random
from dataclasses import replace

import numpy as np
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from rollout import TokenSequence, Trainer
from tests.models import load_reference, random_prompts

# With these, a first step of AdamW at this rate subtracts the gradient, to within its square over eps.
EPS = 1e9
SETTINGS = {
    "model.dtype": "float32",
    "trainer.betas": [0.0, 0.0],
    "trainer.eps": EPS,
    "trainer.max_grad_norm": 1e9,
    "trainer.micro_batch_tokens": 40,
}


def scores(model, sequence):
    ids = torch.tensor(sequence.token_ids, device=model.device)
    logprobs = (model(ids[None, :-1]).logits[0] / (sequence.temperature or 1)).log_softmax(-1)
    is_target = torch.tensor(sequence.loss_mask[1:], device=model.device)
    entropies = -(logprobs.exp() * logprobs).sum(-1)
    return logprobs.gather(1, ids[1:, None])[is_target, 0], entropies[is_target]


def random_sequences(model, seed=0):
    """With shared prompts, gaps and tokens after the last target, as older weights might have drawn them."""
    rng, sequences = random.Random(seed), []
    for prompt in random_prompts([1, 9, 20], seed):
        for reply in random_prompts([1, 12, 7], rng.random()):
            mask = [False] * len(prompt) + [True] + [rng.random() < 0.7 for _ in reply[1:]]
            bare = TokenSequence(prompt + reply, mask)
            with torch.no_grad():
                drawn = scores(model, bare)[0] + torch.tensor([rng.gauss(0, 0.3) for _ in range(sum(mask))])
            sequences.append(replace(bare, logprobs=drawn.clamp(max=-0.01), advantages=rng.gauss(0, 1)))
    rng.shuffle(sequences)
    return sequences


def own_loss(batch):
    return batch.advantages * batch.logprobs.square() - 0.1 * batch.entropies


def pairwise(sequences, logprobs):
    totals = torch.stack([each.sum() for each in logprobs])
    return -torch.nn.functional.logsigmoid(0.1 * (totals[:-1] - totals[1:])).mean()


def token_losses(loss, sequence, logprobs, entropies):
    if loss == "cross_entropy":
        return -logprobs
    advantages, drawn = torch.tensor(sequence.advantages), torch.tensor(sequence.logprobs)
    ratios = (logprobs - drawn).exp()
    if loss == "clipped":
        return -torch.minimum(ratios * advantages, ratios.clamp(0.8, 1.2) * advantages)
    if loss == "cispo":
        return -ratios.detach().clamp(0.8, 1.2) * advantages * logprobs
    if loss == "sapo":
        tau = torch.where(advantages > 0, 1.0, 1.05)
        return -4 / tau * torch.sigmoid(tau * (ratios - 1)) * advantages
    if loss == "dppo":
        moved = logprobs.detach().exp() - drawn.exp()
        return -ratios * advantages * ~((moved.abs() > 0.15) & (moved * advantages > 0))
    return advantages * logprobs.square() - 0.1 * entropies


def plain_loss(model, calls):
    """`calls` are pairs of sequences and a loss. Those without weights share one mean."""
    summed, averaged = 0, []
    for sequences, loss in calls:
        found = [scores(model, sequence) for sequence in sequences]
        if loss is pairwise:
            summed = summed + pairwise(sequences, [logprobs for logprobs, _ in found])
            continue
        for sequence, pair in zip(sequences, found, strict=True):
            losses = token_losses(loss, sequence, *pair)
            if sequence.weights is None:
                averaged.append(losses)
            else:
                summed = summed + (losses * torch.tensor(sequence.weights)).sum()
    return summed + (torch.cat(averaged).mean() if averaged else 0)


def make_calls(policy, calls, between=lambda: None):
    for sequences, loss in calls:
        if loss is pairwise:
            policy.forward_backward_custom(sequences, loss)
        else:
            policy.forward_backward(sequences, loss)
        between()


def saved_weights(policy, folder):
    policy.save(folder, weights_only=True)
    return load_file(folder / "model.safetensors")


def assert_steps_on_plain_gradient(policy, source, calls, folder):
    """After `make_calls`, on a policy with `SETTINGS` that has the weights of `source`."""
    model = load_reference(source)
    loss = plain_loss(model, calls)
    loss.backward()
    metrics = policy.optim_step(learning_rate=EPS)
    after = saved_weights(policy, folder)
    gradients = {name: each.grad for name, each in model.named_parameters()}
    found = {name: each.detach() - after[name] for name, each in model.named_parameters()}
    torch.testing.assert_close(found, gradients, atol=2e-5, rtol=1e-4)
    norm = torch.nn.utils.get_total_norm(gradients.values()).item()
    assert norm > 0.1
    np.testing.assert_allclose([metrics["train/loss"], metrics["train/grad_norm"]], [loss.item(), norm], 1e-4)
    return metrics


class PlainTrainer(Trainer):
    """For one worker."""

    def __init__(self, config, device):
        self.model = AutoModelForCausalLM.from_pretrained(config.model.path, dtype=torch.float32).to(device)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), weight_decay=0)

    def logprobs(self, sequences):
        return [scores(self.model, sequence)[0] for sequence in sequences]

    def forward_backward(self, sequences, loss):
        for place, sequence in enumerate(sequences):
            term = loss([place], *scores(self.model, sequence))
            if term.requires_grad:
                term.backward()

    def optim_step(self, learning_rate, gradient_scale):
        for parameter in self.model.parameters():
            parameter.grad *= gradient_scale
        norm = torch.nn.utils.clip_grad_norm_(self.model.parameters(), 1.0)
        self.optimizer.param_groups[0]["lr"] = learning_rate
        self.optimizer.step()
        return {"grad_norm": norm.item()}

    def zero_grad(self):
        self.optimizer.zero_grad()

    def named_weights(self):
        return self.model.named_parameters()

    def save(self, folder):
        self.model.save_pretrained(folder)
        torch.save([self.model.state_dict(), self.optimizer.state_dict()], folder / "state.pt")

    def load(self, folder):
        weights, optimizer = torch.load(folder / "state.pt")
        self.model.load_state_dict(weights)
        self.optimizer.load_state_dict(optimizer)
