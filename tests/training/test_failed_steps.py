"""The built-in trainer's step is all or nothing, and float16 finds its own loss scale."""

import shutil
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file, save_file

from rollout import RolloutError
from rollout.training import optimizer
from rollout.training.failures import StepAbandoned
from rollout.training.optimizer import LossScale
from tests.models import load_reference
from tests.training.conftest import groups_from


def saved(trainer, folder):
    folder.mkdir()
    trainer.save(folder)
    return {str(path.relative_to(folder)): load_file(path) for path in folder.rglob("*.safetensors")}


def with_rewards(groups, scale):
    return [replace(group, rewards=[reward * scale for reward in group.rewards]) for group in groups]


def fail_at_call(count, error):
    calls = iter(range(count))

    def fail(*_):
        if next(calls, None) is None:
            raise error

    return fail


@pytest.mark.parametrize("offload", ["true", "false"])
@pytest.mark.parametrize("place", ["stop", "check", "forward", "backward", "critic"])
@pytest.mark.thorough
def test_a_step_that_fails_after_an_update_is_undone(build, tiny, tmp_path, place, offload):
    settings = ["algorithm=ppo", "model.dtype=bfloat16", "trainer.micro_batch_tokens=999"]
    trainer = build(*settings, f"trainer.offload={offload}", "guard.logprob_gap=100")
    groups = groups_from(load_reference(tiny()))
    trainer.train(groups)
    before = saved(trainer, tmp_path / "before")
    trainer.leave_and_return()

    out_of_memory = torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB. GPU 0 has")
    policy, critic = trainer.rank.models["policy"], trainer.rank.models["critic"]
    block, critics_block = policy.network.model.model.layers[1], critic.network.model.layers[0]
    if not policy.network.is_fused:  # which does not call a layer's parts
        block, critics_block = block.mlp, critics_block.mlp
    if place == "stop":
        steps = next(iter(policy.optimizer._adam.state.values()))["step"]
        policy.ranks.should_stop = lambda: steps.item() == 3
    elif place in ("check", "forward"):  # the passes: old log-probs, an update, its check, the next update
        block.register_forward_hook(fail_at_call(2 if place == "check" else 3, out_of_memory))
    elif place == "backward":
        block.register_full_backward_hook(fail_at_call(1, out_of_memory))
    else:
        critics_block.register_forward_hook(fail_at_call(3, out_of_memory))
    with pytest.raises(RolloutError) as failure:
        trainer.train(groups)
    if place == "stop":
        assert failure.type is StepAbandoned
    else:
        assert "allocate 2.00 GiB). Lower trainer.micro_batch_tokens" in str(failure.value)
    torch.testing.assert_close(saved(trainer, tmp_path / "after"), before, atol=0, rtol=0)


@pytest.mark.parametrize(
    ("settings", "scale", "message"),
    [
        (["algorithm=dr_grpo"], -1e21, r"policy's gradient.*a reward of -9\.\d+e\+20"),
        (["algorithm=dr_grpo", "model.dtype=float16"], 1e21, r"policy's gradient.*a reward of"),
        (["algorithm=ppo"], 1e30, r"critic's gradient.*a reward of"),
        (["trainer.learning_rate=1e38"], 1, r"policy's weights.*Lower trainer\.learning_rate"),
        (
            ["trainer.learning_rate=1e38", "algorithm=gspo"],
            1,
            r"policy's weights.*Lower trainer\.learning_rate",
        ),
        (["algorithm=ppo", "algorithm.critic_learning_rate=1e38"], 1, r"Lower algorithm\.critic_learning"),
    ],
)
def test_an_overflow_names_its_true_cause_and_changes_nothing(
    build, tiny, tmp_path, settings, scale, message
):
    trainer = build(*settings)
    before = saved(trainer, tmp_path / "before")
    with pytest.raises(RolloutError, match=message):
        trainer.train(with_rewards(groups_from(load_reference(tiny())), scale))
    torch.testing.assert_close(saved(trainer, tmp_path / "after"), before, atol=0, rtol=0)


@pytest.mark.parametrize("scale", [1e-6, 1e5])
def test_float16_gets_the_gradient_of_float32_however_large_it_is(build, tiny, scale):
    groups = with_rewards(groups_from(load_reference(tiny())), scale)
    half, full = (
        build("algorithm=dr_grpo", f"model.dtype={dtype}").train(groups) for dtype in ("float16", "float32")
    )
    assert half["train/grad_norm"] == pytest.approx(full["train/grad_norm"], rel=0.01)
    assert (half["train/loss_scale"] < LossScale().value) == (scale > 1)


def test_the_loss_scale_grows_again_and_is_resumed(build, tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(optimizer, "UPDATES_PER_DOUBLING", 2)
    settings = ["algorithm=dr_grpo", "model.dtype=float16", "trainer.learning_rate=0"]
    first, second, groups = build(*settings), build(*settings), groups_from(load_reference(tiny()))
    lowered = first.train(with_rewards(groups, 1e4))["train/loss_scale"]
    assert lowered < LossScale().value
    first.save(tmp_path)
    second.load(tmp_path)
    assert second.train(groups)["train/loss_scale"] == 2 * lowered


def test_an_adapter_trained_in_float16_resumes_in_bfloat16(build, tiny, tmp_path):
    folder = shutil.copytree(tiny(), tmp_path / "model")
    # Values that the two dtypes round differently.
    weights = {name: tensor * 1.003 for name, tensor in load_file(tiny() / "model.safetensors").items()}
    save_file(weights, folder / "model.safetensors")
    first, second = (
        build(f"model.path={folder}", "lora.rank=4", f"model.dtype={dtype}")
        for dtype in ("float16", "bfloat16")
    )
    first.train(groups_from(load_reference(folder)))
    name, before = "adapter_model.safetensors", saved(first, tmp_path / "first")
    second.load(tmp_path / "first")
    torch.testing.assert_close(saved(second, tmp_path / "second")[name], before[name], atol=0, rtol=0)
