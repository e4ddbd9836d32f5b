"""Each way of making a pass gives the gradient of plain transformers, with one sample at a time."""

import random
from dataclasses import replace

import pytest
import torch
import torch.distributed as dist

from rollout import Sample
from rollout.policy import learner
from rollout.training import memory_plan, networks, plain_backbone
from rollout.training.batch_loss import BatchLoss
from rollout.training.tensor_files import whole
from tests.models import ARCHITECTURES, load_reference, random_prompts, reference_logprobs
from tests.training.conftest import ScoredGroup, SpreadPolicy, fuse_on_the_cpu

TEMPERATURE = 0.7
SETTINGS = [
    "algorithm=dr_grpo",
    "algorithm.importance_cap=null",
    "trainer.max_grad_norm=1e9",
    "trainer.micro_batch_tokens=400",
    f"sampling.temperature={TEMPERATURE}",
]


def uneven_groups(model, short=False):
    """Prompts and responses that end inside, on and past a tile's edge. The interpreter gets short ones."""
    shapes = {4: [1, 3], 1: [3, 2]} if short else {70: [1, 66, 5], 1: [3, 1], 64: [2, 9]}
    groups, rng = [], random.Random(0)
    for prompt, lengths in zip(random_prompts(shapes), shapes.values(), strict=True):
        samples = []
        for tokens in random_prompts(lengths, seed=len(prompt)):
            logprobs = reference_logprobs(model, prompt, tokens, TEMPERATURE).tolist()
            samples.append(Sample(tokens, logprobs, [0] * len(tokens), "", "stop"))
        groups.append(ScoredGroup(prompt, samples, [rng.random() for _ in samples]))
    return groups


def plain_gradients(model, groups, entropy_coef=0):
    count = sum(len(group.samples) for group in groups)
    for group in groups:
        for sample, reward in zip(group.samples, group.rewards, strict=True):
            ids = torch.tensor([group.prompt_ids + sample.token_ids[:-1]], device=model.device)
            logits = model(ids).logits[0, len(group.prompt_ids) - 1 :].float() / TEMPERATURE
            logprobs = logits.log_softmax(-1)[range(len(logits)), sample.token_ids]
            advantage = reward - sum(group.rewards) / len(group.rewards)
            bonus = entropy_coef * torch.distributions.Categorical(logits=logits).entropy().sum()
            (-(advantage * logprobs.sum() + bonus) / (count * 12)).backward()
    return {name: parameter.grad.float().cpu() for name, parameter in model.named_parameters()}


def kept_gradients(trainer):
    """Each update fills them in."""
    gradients, optimizer = {}, trainer.trainer.optimizer

    def keep(*_):
        for name, parameter in optimizer.parameters.items():
            gradients[name] = whole(parameter.grad).to("cpu", copy=True)

    optimizer._adam.register_step_pre_hook(keep)
    return gradients


def train_and_keep_gradients(trainer, groups):
    gradients = kept_gradients(trainer)
    return trainer.train(groups), gradients


def set_passes(monkeypatch, **choices):
    monkeypatch.setattr(memory_plan.MemoryPlan, "settle", lambda _, batch: vars(batch).update(choices))


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("architecture", "head_dim", "recomputed_layers", "sharded", "entropy_coef"),
    [
        ("llama", 64, 0, False, 0),
        ("qwen2", 64, 2, True, 0),
        ("qwen3", 128, 1, False, 0),
        ("qwen3", 128, 0, True, 0),
        ("llama", 64, 0, False, 2),
    ],
)
def test_fused_layers(
    build,
    tiny,
    device,
    fused_dtype,
    monkeypatch,
    architecture,
    head_dim,
    recomputed_layers,
    sharded,
    entropy_coef,
):
    folder = tiny(architecture, head_dim=head_dim)
    monkeypatch.setattr(networks, "_needs_fsdp", lambda *_: sharded)
    set_passes(monkeypatch, recomputed_layers=recomputed_layers, keeps_logits=not recomputed_layers)
    settings = [
        f"model.path={folder}",
        f"model.dtype={fused_dtype}",
        f"algorithm.entropy_coef={entropy_coef}",
    ]
    trainer = build(*settings, *SETTINGS)
    assert trainer.trainer.network.is_fused
    groups = uneven_groups(load_reference(folder), short=device == "cpu")
    metrics, found = train_and_keep_gradients(trainer, groups)
    expected = plain_gradients(load_reference(folder), groups, entropy_coef)
    if fused_dtype == "float32":
        assert metrics["mismatch/logprob_abs_max"] < 1e-4
        torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-6)
        return
    rounded = plain_gradients(load_reference(folder, torch.bfloat16, device), groups, entropy_coef)
    for name, exact in expected.items():
        assert (found[name] - exact).norm() <= 1.5 * (rounded[name] - exact).norm(), name


def eager_reference(folder, dtype=torch.float32, device="cpu"):
    model = load_reference(folder, dtype, device)
    model.set_attn_implementation("eager")
    return model


FAMILIES = {
    "mistral": {},
    "gemma3": {},
    "gpt_oss": {},
    "qwen3-yarn": {},
    "qwen2": {"use_sliding_window": True, "sliding_window": 40, "max_window_layers": 1},
    "qwen3_moe": {"use_sliding_window": True, "sliding_window": 40},
    "qwen3_next": {},
    "qwen3_5": {},
    "qwen3_5_moe": {},
}


@pytest.mark.parametrize("architecture", FAMILIES)
@pytest.mark.thorough
def test_each_family_in_one_row_with_shared_prompts(build, tiny, monkeypatch, architecture):
    """The windows end inside the longest prompt for some tokens, and after it for others."""
    folder = tiny(architecture, **FAMILIES[architecture])
    monkeypatch.setattr(networks, "_needs_fsdp", lambda: architecture in ("gemma3", "qwen3_5_moe"))
    set_passes(monkeypatch, recomputed_layers=1)
    trainer, rows = build(f"model.path={folder}", *SETTINGS, "trainer.micro_batch_tokens=999"), []
    trainer.trainer.network.register_forward_pre_hook(lambda *_: rows.append(torch.is_grad_enabled()))
    groups = uneven_groups(eager_reference(folder))
    metrics, found = train_and_keep_gradients(trainer, groups)
    assert sum(rows) == 1
    assert metrics["mismatch/logprob_abs_max"] < 1e-4
    torch.testing.assert_close(found, plain_gradients(eager_reference(folder), groups), rtol=1e-3, atol=1e-6)


@pytest.mark.parametrize("architecture", ["gemma3", "qwen3_5_moe"])
@pytest.mark.thorough
def test_transformers_modules_on_our_kernels(build, tiny, monkeypatch, architecture):
    monkeypatch.setattr(plain_backbone, "_has_kernels", lambda _: True)
    folder = tiny(architecture)
    trainer = build(f"model.path={folder}", *SETTINGS)
    assert "forward" in vars(trainer.trainer.network.model.model.layers[0].input_layernorm)
    groups = uneven_groups(eager_reference(folder), short=True)
    _, found = train_and_keep_gradients(trainer, groups)
    torch.testing.assert_close(found, plain_gradients(eager_reference(folder), groups), rtol=1e-3, atol=1e-6)


ROUNDED = [("mistral", 0), ("gemma3", 1), ("qwen3_moe", 0), ("qwen3_5", 1), ("qwen3_next", 0), ("gpt_oss", 1)]


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("device", "architecture", "recomputed_layers"),
    [("cpu", *case) for case in ROUNDED[:-1]]
    + [pytest.param("cuda", *case, marks=pytest.mark.gpu) for case in ROUNDED],
)
def test_each_family_in_bfloat16_is_as_accurate_as_transformers(
    build, tiny, device, monkeypatch, architecture, recomputed_layers
):
    """Every token goes to all the experts, so that rounding cannot send it to others.

    A first token's delta rule can give nearly zero. With a small eps, the norm after it would magnify that
    one value's rounding until it was most of the gradient.
    """
    set_passes(monkeypatch, recomputed_layers=recomputed_layers, keeps_logits=not recomputed_layers)
    has_experts = "num_experts_per_tok" in ARCHITECTURES[architecture]
    folder = tiny(architecture, rms_norm_eps=1e-3, **({"num_experts_per_tok": 8} if has_experts else {}))
    trainer = build(f"model.path={folder}", "model.dtype=bfloat16", *SETTINGS)
    groups = uneven_groups(eager_reference(folder))
    _, found = train_and_keep_gradients(trainer, groups)
    expected = plain_gradients(eager_reference(folder), groups)
    rounded = plain_gradients(eager_reference(folder, torch.bfloat16, device), groups)
    ours, theirs = (
        torch.stack([(gradients[name] - exact).norm() / exact.norm() for name, exact in expected.items()])
        for gradients in (found, rounded)
    )
    assert ours.mean() <= 1.5 * theirs.mean()
    assert ours.max() <= 2 * theirs.max()


def test_the_entropy_bonus_also_acts_on_samples_with_no_advantage(build, tiny):
    groups = uneven_groups(load_reference(tiny()))
    groups[0] = replace(groups[0], rewards=[1.0] * 3)
    _, found = train_and_keep_gradients(build(*SETTINGS, "algorithm.entropy_coef=2"), groups)
    expected = plain_gradients(load_reference(tiny()), groups, entropy_coef=2)
    torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-6)


@pytest.mark.thorough
@pytest.mark.parametrize("algorithm", ["algorithm=dapo", "algorithm=ppo"])
def test_fused_layers_see_each_update_and_resume(build, tiny, tmp_path, fused_dtype, algorithm):
    folder = tiny(num_hidden_layers=1)
    settings = [f"model.path={folder}", f"model.dtype={fused_dtype}", algorithm, "algorithm.kl_coef=0.1"]
    settings += [f"sampling.temperature={TEMPERATURE}", "trainer.micro_batch_tokens=null"]
    first, second = build(*settings), build(*settings)
    assert first.train(uneven_groups(load_reference(folder), short=True))["train/kl"] > 1e-5
    first.leave_and_return()
    first.save(tmp_path)
    second.load(tmp_path)
    rounded = load_reference(tmp_path, getattr(torch, fused_dtype)).float()  # as an engine would hold them
    groups = uneven_groups(rounded, short=True)
    expected = first.train(groups)
    assert second.train(groups) == pytest.approx(expected, rel=1e-5, abs=1e-7)
    assert expected["mismatch/logprob_abs_max"] < (1e-4 if fused_dtype == "float32" else 0.15)


def train_as_one_of_two(rank, folder, settings, groups):
    fuse_on_the_cpu(monkeypatch := pytest.MonkeyPatch())
    monkeypatch.setattr(learner, "deal_out", lambda *_: [[0, 1, 2, 3], [4]])
    dist.init_process_group("gloo", store=dist.FileStore(str(folder / "store"), 2), rank=rank, world_size=2)
    trainer = SpreadPolicy(settings)
    assert trainer.trainer.network.is_fused
    torch.save(train_and_keep_gradients(trainer, groups)[1], folder / f"{rank}.pt")
    dist.destroy_process_group()


@pytest.mark.thorough
@pytest.mark.skipif(torch.cuda.is_available(), reason="kernels are interpreted only where there is no GPU")
def test_fused_layers_on_two_ranks_with_uneven_work(tiny, tmp_path, monkeypatch):
    """The second rank has nothing to learn from, and fewer rows."""
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    groups = uneven_groups(load_reference(tiny()), short=True)
    idle = replace(groups[1], samples=groups[1].samples[:1], rewards=[1.0])
    settings = [f"model.path={tiny()}", "sampling.max_tokens=12", *SETTINGS, "trainer.micro_batch_tokens=5"]
    torch.multiprocessing.spawn(train_as_one_of_two, (tmp_path, settings, [*groups, idle]), nprocs=2)
    expected = plain_gradients(load_reference(tiny()), [*groups, idle])
    torch.testing.assert_close(torch.load(tmp_path / "1.pt"), expected, rtol=1e-3, atol=1e-6)


@pytest.mark.parametrize("recomputed_layers", [0, 1, 2])
def test_transformers_layers_with_some_recomputed(build, tiny, monkeypatch, recomputed_layers):
    set_passes(monkeypatch, recomputed_layers=recomputed_layers)
    trainer, calls = build(*SETTINGS), []
    for layer in trainer.trainer.network.model.model.layers:
        layer.mlp.register_forward_pre_hook(lambda *_: calls.append(torch.is_grad_enabled()))
    groups = uneven_groups(load_reference(tiny()))[:1]
    _, found = train_and_keep_gradients(trainer, groups)
    assert sum(calls) == 2 + recomputed_layers
    torch.testing.assert_close(found, plain_gradients(load_reference(tiny()), groups), rtol=1e-3, atol=1e-6)


@pytest.mark.parametrize("equal", [{0}, {0, 1, 2}])
def test_groups_with_equal_rewards_get_no_backward_pass_and_the_update_is_the_same(
    build, tiny, monkeypatch, equal
):
    varied = uneven_groups(load_reference(tiny()))
    groups = [
        replace(group, rewards=[1.0] * len(group.samples)) if number in equal else group
        for number, group in enumerate(varied)
    ]

    def two_steps():
        trainer, passes = build(*SETTINGS, "trainer.micro_batch_tokens=80", "guard.logprob_gap=100"), []
        trainer.train(varied)  # which gives the optimizer momentum
        trainer.trainer.network.register_forward_pre_hook(lambda *_: passes.append(torch.is_grad_enabled()))
        metrics, gradients = train_and_keep_gradients(trainer, groups)
        return sum(passes), (metrics, gradients, dict(trainer.named_weights()))

    fewer, skipping = two_steps()
    monkeypatch.setattr(BatchLoss, "_moves", lambda *_: True)
    all_passes, whole_batch = two_steps()
    assert fewer < all_passes
    torch.testing.assert_close(skipping, whole_batch)


@pytest.mark.parametrize("setting", ["algorithm.kl_coef=0.1", "algorithm=ppo algorithm.gamma=0.9"])
def test_nothing_is_skipped_where_equal_rewards_still_give_a_gradient(build, tiny, setting):
    groups = [
        replace(each, rewards=[1.0] * len(each.samples)) for each in uneven_groups(load_reference(tiny()))
    ]
    trainer, learnt = build(*setting.split(), f"sampling.temperature={TEMPERATURE}"), []
    trainer.trainer.network.register_forward_pre_hook(
        lambda _, given: learnt.append(len(given[0].targets) * torch.is_grad_enabled())
    )
    metrics = trainer.train(groups)
    assert sum(learnt) == metrics["train/tokens"] * trainer.config.algorithm.epochs_per_step > 0
