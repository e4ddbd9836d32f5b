"""The optimizer's settings, against torch's and transformers' own."""

import json

import pytest
import torch
import torch.distributed as dist
from transformers import get_scheduler

from rollout import RolloutError, TokenSequence
from rollout.cli.settings import load_config
from rollout.config import TrainConfig
from rollout.controller.launch import prepare
from rollout.controller.run_folder import RunFolder
from rollout.tracking.logs import CONFIG_FILE
from rollout.training.optimizer import schedule_factor
from tests.jobs import tiny_job, write_sevens
from tests.models import load_reference
from tests.reliability.test_stored_runs import STORED
from tests.training.conftest import RATE, SpreadPolicy, groups_from
from tests.training.test_gradients import train_and_keep_gradients


@pytest.mark.parametrize("warmup", [0, 3])
@pytest.mark.parametrize(
    ("ours", "theirs", "floor"),
    [
        ("constant", "constant_with_warmup", 0),
        ("linear", "linear", 0),
        ("cosine", "cosine", 0),
        ("cosine", "cosine_with_min_lr", 0.1),
    ],
)
def test_schedules_equal_transformers(ours, theirs, floor, warmup):
    settings = [
        f"trainer.lr_schedule={ours}",
        f"trainer.warmup_steps={warmup}",
        f"trainer.min_lr_ratio={floor}",
    ]
    config = load_config("train", TrainConfig, settings).trainer
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=1)
    schedule = get_scheduler(theirs, optimizer, warmup, 10, {"min_lr_rate": floor} if floor else None)
    for steps_done in range(10):
        assert schedule_factor(config, steps_done, 10) == pytest.approx(schedule.get_last_lr()[0])
        optimizer.step()
        schedule.step()


def test_a_resumed_trainer_follows_adamw_with_its_schedule_betas_and_eps(build, tiny, tmp_path):
    settings = ["steps=4", "trainer.warmup_steps=2", "trainer.lr_schedule=linear"]
    settings += ["trainer.betas=[0.5,0.8]", "trainer.eps=1e-3", "guard.logprob_gap=100"]
    model, groups = load_reference(tiny()), groups_from(load_reference(tiny()))
    optimizer = torch.optim.AdamW(model.parameters(), RATE, betas=(0.5, 0.8), eps=1e-3, weight_decay=0)
    schedule, rates = get_scheduler("linear", optimizer, 2, 4), []
    for step in range(4):
        trainer = build(*settings)
        if step:
            trainer.load(tmp_path / str(step - 1))
        metrics, gradients = train_and_keep_gradients(trainer, groups)
        trainer.save(tmp_path / str(step))
        rates.append(metrics["train/learning_rate"])
        for name, parameter in model.named_parameters():
            parameter.grad = gradients[name]
        optimizer.step()
        schedule.step()
    assert rates == [0, RATE / 2, RATE, RATE / 2]
    torch.testing.assert_close(load_reference(tmp_path / "3").state_dict(), model.state_dict())


def train_with_an_idle_rank(rank, folder, settings):
    dist.init_process_group("gloo", store=dist.FileStore(str(folder / "store"), 2), rank=rank, world_size=2)
    trainer = SpreadPolicy(settings)
    trainer.version = 1
    trainer.forward_backward([TokenSequence([1, 2, 3], [0, 1, 1])], "cross_entropy")
    assert trainer.optim_step()["train/learning_rate"] == RATE / 2
    trainer.save(folder / "saved")


@pytest.mark.thorough
def test_a_rank_without_sequences_has_the_same_rate(tiny, tmp_path, monkeypatch):
    """AdamW's first update moves a weight by the rate, and each rank holds half of the norm's."""
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    settings = [f"model.path={tiny()}", f"trainer.learning_rate={RATE}", "trainer.warmup_steps=2"]
    torch.multiprocessing.spawn(train_with_an_idle_rank, (tmp_path, settings), nprocs=2)
    before, after = (load_reference(folder).model.norm.weight for folder in (tiny(), tmp_path / "saved"))
    assert (after - before).abs().tolist() == pytest.approx([RATE / 2] * len(before), rel=1e-2)


def test_a_setting_that_a_stored_run_did_not_know_counts_as_a_change(tiny, tmp_path, caplog):
    job = [*tiny_job(tiny, tmp_path / "data.jsonl"), f"output_dir={tmp_path}"]

    def reopen(*settings):
        RunFolder(*prepare(load_config("train", TrainConfig, [*job, *settings])))
        (tmp_path / "metrics.jsonl").write_text('{"step": 1}\n')

    reopen()
    stored = json.loads((tmp_path / CONFIG_FILE).read_text())
    del stored["trainer"]["lr_schedule"], stored["teacher"]
    (tmp_path / CONFIG_FILE).write_text(json.dumps(stored))
    with pytest.raises(RolloutError, match="lr_schedule was 'constant' and is now 'cosine'"):
        reopen("trainer.lr_schedule=cosine")
    with pytest.raises(RolloutError, match=r"reward_options was \{\} and is now"):
        reopen("reward_options.strict=true")
    reopen("trainer.lr_schedule=cosine", "allow_changes=true")
    reopen("trainer.lr_schedule=cosine", "steps=50")
    assert "and is now 50, so the learning rate goes on as in a run of that length" in caplog.text


def test_the_built_in_task_has_its_own_rate_unless_one_is_given_or_stored(tiny, tmp_path):
    def settled(*settings):
        job = [f"model.path={tiny(tokenizer=True)}", f"output_dir={tmp_path}", *settings]
        trainer = prepare(load_config("train", TrainConfig, job))[0].trainer
        return trainer.learning_rate, trainer.lr_schedule

    assert settled() == (1e-5, "linear")
    assert settled("trainer.lr_schedule=constant") == (1e-5, "constant")
    assert settled("trainer.learning_rate=3e-5") == (3e-5, "constant")
    assert settled(f"data.train={write_sevens(tmp_path / 'data.jsonl')}") == (2e-5, "constant")
    stored = json.loads((STORED / "format-1/grpo" / CONFIG_FILE).read_text())
    stored["data"]["train"], stored["trainer"]["learning_rate"] = "arithmetic", 2e-5
    (tmp_path / CONFIG_FILE).write_text(json.dumps(stored))
    (tmp_path / "metrics.jsonl").write_text('{"step": 1}\n')
    assert settled() == (2e-5, "constant")
