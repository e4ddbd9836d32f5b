"""Every rank writes its own shards of the resume state, and any number of ranks reads them."""

import json
import pickle
import resource
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from datetime import timedelta
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file

from rollout import RolloutError
from rollout.training import file_writer, sharded_state
from rollout.training.failures import gather
from rollout.training.tensor_files import whole
from tests.models import load_reference
from tests.reliability.attempts import MakesAFolder
from tests.training.conftest import SpreadPolicy, groups_from

pytestmark = pytest.mark.thorough

FORMAT_1 = Path(__file__).parents[1] / "reliability/stored/format-1"
CASES = {
    "tied": ("qwen3", "algorithm=ppo", "model.dtype=float16"),
    "lora": ("qwen3", "algorithm=ppo", "lora.rank=1"),  # which is not sharded
    "experts": ("qwen3_moe",),
}


def state_of(trainer):
    state = {}
    for learner, model in trainer.settled().models.items():
        optimizer = model.optimizer
        state[learner] = [whole(tensor).detach().cpu().clone() for tensor in optimizer.tensors()]
        state[f"{learner} loss scale"] = vars(optimizer.loss_scale) if optimizer.loss_scale else {}
    return state


def assert_equal(found, expected):
    torch.testing.assert_close(found, expected, atol=0, rtol=0)


def trainer_on_cpu(*settings):
    return SpreadPolicy(["guard.logprob_gap=100", "sampling.max_tokens=12", *settings])


@contextmanager
def full_disk(is_full):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    if is_full:
        resource.setrlimit(resource.RLIMIT_FSIZE, (10_000, limits[1]))
    yield
    resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def resume_train_and_save(folder, settings, groups):
    rank, size = dist.get_rank(), dist.get_world_size()
    trainer = trainer_on_cpu(*settings)
    if size > 1:
        trainer.load(folder / f"by-{size - 1}")
        assert_equal(state_of(trainer), torch.load(folder / f"by-{size - 1}.pt"))
    trainer.train(groups)
    state = state_of(trainer)
    if rank == 0:
        torch.save(state, folder / f"by-{size}.pt")
    trainer.save(folder / f"by-{size}")
    return trainer


def save_while_training_goes_on(trainer, folder, groups):
    """Without spare memory, the writer would be waited for, so its threads are held only for a while."""
    gate = threading.Event()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            file_writer, "ThreadPoolExecutor", partial(ThreadPoolExecutor, initializer=lambda: gate.wait(60))
        )
        trainer.settled().begin_save(folder, weights_only=False)
        trainer.train(groups[:1])
        trainer.settled().stay()  # which overwrites the host copy
        gate.set()
    digests = gather(trainer.rank.finish_save(folder))
    if dist.get_rank() == 0:
        sharded_state.write_checksums(digests)


def fail_on_one_rank(trainer, folder):
    for failing_rank in range(2):  # the first fails amid the gathers for the model, the second in its shards
        with full_disk(dist.get_rank() == failing_rank), pytest.raises(RolloutError) as failure:
            trainer.save(folder / f"full-{failing_rank}")
        assert "File too large. Check the free space." in str(failure.value)
    trainer.save(folder / "flipped")
    path = max((folder / "flipped/optimizer").glob("*.safetensors"))
    if dist.get_rank() == 0:
        path.write_bytes(flip_last_bit(path.read_bytes()))
    dist.barrier()
    with pytest.raises(RolloutError, match=f"{path.name} is damaged"):
        trainer.load(folder / "flipped")


def convert_format_1(folder):
    trainer = trainer_on_cpu(f"model.path={FORMAT_1}/model", "algorithm=ppo")
    trainer.load(FORMAT_1 / "split/checkpoints/step-2")
    trainer.save(folder / "converted")


def run_rank(rank, folder, jobs):
    """In groups of 1, 2 and 3 ranks, each of which goes on from the one before."""
    torch.set_num_threads(1)
    for size in range(rank + 1, 4):
        store = dist.FileStore(str(folder / f"store-{size}"), size)
        dist.init_process_group("gloo", store=store, rank=rank, world_size=size, timeout=timedelta(minutes=5))
        for name, (settings, groups) in jobs.items():
            trainer = resume_train_and_save(folder / name, settings, groups)
            if size == 3:
                save_while_training_goes_on(trainer, folder / name / "background", groups)
        if size == 2:
            fail_on_one_rank(trainer, folder)
            convert_format_1(folder)
        dist.destroy_process_group()


def flip_last_bit(content):
    return content[:-1] + bytes([content[-1] ^ 1])


def settings_of(case, tiny):
    architecture, *settings = CASES[case]
    return [f"model.path={tiny(architecture)}", *settings]


@pytest.fixture(scope="module")
def saved(tiny, tmp_path_factory):
    folder, jobs = tmp_path_factory.mktemp("ranks"), {}
    for case, (architecture, *_) in CASES.items():
        (folder / case).mkdir()
        jobs[case] = settings_of(case, tiny), groups_from(load_reference(tiny(architecture)))
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
        torch.multiprocessing.spawn(run_rank, (folder, jobs), nprocs=3)
    return folder


@pytest.mark.parametrize("case", CASES)
def test_one_rank_resumes_exactly_what_several_saved(build, tiny, saved, case):
    trainer = build(*settings_of(case, tiny))
    for size in (2, 3):
        trainer.load(saved / case / f"by-{size}")
        assert_equal(state_of(trainer), torch.load(saved / case / f"by-{size}.pt"))


@pytest.mark.parametrize("case", CASES)
def test_a_background_save_by_several_ranks_equals_a_blocking_one(saved, case):
    blocking, background = (
        {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}
        for folder in (saved / case / "by-3", saved / case / "background")
    )
    assert background == blocking


def test_each_rank_writes_its_share_and_nothing_is_stored_twice(saved):
    folder = saved / "tied/by-3"
    weights = sum(tensor.numel() for tensor in load_file(folder / "model.safetensors").values())
    shares = [
        sum(shard.numel() for name, shard in load_file(path).items() if not name.endswith(".step"))
        for path in (folder / "optimizer").glob("*.safetensors")
    ]
    assert sum(shares) == 2 * weights
    assert shares == pytest.approx([2 * weights / 3] * 3, rel=0.05)


def test_format_1_read_by_two_ranks_and_saved_again_is_the_same_state(build, saved):
    old, new = (build(f"model.path={FORMAT_1}/model", "algorithm=ppo") for _ in range(2))
    old.load(FORMAT_1 / "split/checkpoints/step-2")
    new.load(saved / "converted")
    assert_equal(state_of(new), state_of(old))


@pytest.mark.parametrize("part", ["optimizer", "critic", "critic/optimizer"])
def test_a_damaged_missing_or_foreign_shard_is_named(build, tiny, saved, tmp_path, part):
    trainer = build(*settings_of("tied", tiny))
    checkpoint = shutil.copytree(saved / "tied/by-3", tmp_path / "checkpoint")
    folder = checkpoint / part
    _, middle, _ = sorted(folder.glob("*.safetensors"))
    content, checksums = middle.read_bytes(), folder / sharded_state.CHECKSUMS_FILE

    def assert_refused(message):
        with pytest.raises(RolloutError, match=message):
            trainer.load(checkpoint)

    for changed in (flip_last_bit(content), content[:-1], content.replace(b"[22", b"[23")):
        assert changed != content
        middle.write_bytes(changed)
        assert_refused(f"{part}/{middle.name} is damaged")
    middle.write_bytes(content)
    foreign = shutil.copy(middle, folder / "copy.safetensors")
    assert_refused(f"{part} holds copy.safetensors")
    foreign.unlink()
    middle.unlink()
    assert_refused(f"{part} is damaged: it lacks {middle.name}")
    others = {name: value for name, value in json.loads(checksums.read_text()).items() if name != middle.name}
    checksums.write_text(json.dumps(others))
    assert_refused(f"{part} is damaged: its shards of .*model.* do not fit")
    checksums.write_text("{")
    assert_refused(f"{part}/{checksums.name} is damaged")


def test_a_checkpoint_holds_no_pickle_and_one_put_there_is_not_read(build, tiny, saved, tmp_path):
    checkpoint = shutil.copytree(saved / "tied/by-2", tmp_path / "checkpoint")
    assert {path.suffix for path in checkpoint.rglob("*") if path.is_file()} == {".json", ".safetensors"}
    for part in ("optimizer", "critic", "critic/optimizer"):
        for name in (".metadata", "__0.metadata", "__0_0.distcp"):
            (checkpoint / part / name).write_bytes(pickle.dumps(MakesAFolder(tmp_path / "ran")))
    build(*settings_of("tied", tiny)).load(checkpoint)
    assert not (tmp_path / "ran").exists()
