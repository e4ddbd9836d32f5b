"""Models from a hub. transformers' own from_pretrained is the yardstick."""

import json
import shutil

import pytest
from huggingface_hub import constants, hf_api
from transformers import AutoModelForCausalLM, AutoTokenizer
from transformers.utils import hub as transformers_hub

from rollout import Engine, RolloutError, SamplingParams
from rollout.cli import sweep
from rollout.cli.main import main
from rollout.cli.settings import load_config
from rollout.config import TrainConfig
from rollout.controller.checkpoints import RunState
from rollout.controller.launch import prepare
from rollout.controller.pinned_models import PinnedModels
from rollout.controller.run_folder import RunFolder
from rollout.workers.engine_spec import read_model
from tests.adapters import edit_settings, save_adapter
from tests.jobs import read_metrics, tiny_job, train
from tests.mock_hub import MockHub
from tests.models import load_reference, logprob_errors, random_prompts
from tests.reward_models import save_classifier, save_judge

NAME = "owner/model"
UNWANTED = ["model.fp16.safetensors", "consolidated.safetensors", "original/model.safetensors", "license.bin"]
LICENCES = ["LICENSE", "Notice.txt", "licence.md", "USE_POLICY.md"]
RARE_LICENCES = ["THIRD_PARTY_NOTICES.txt", "Some LICENSE AGREEMENT", "LICENSES/MIT.txt"]


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """The variables are for new processes; this one read them when it imported the clients."""
    hub = MockHub()
    settings = {"HF_ENDPOINT": hub.url, "HF_HUB_CACHE": str(tmp_path / "cache"), "HF_HUB_OFFLINE": "0"}
    for name, value in settings.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setenv("HF_HUB_DISABLE_IMPLICIT_TOKEN", "1")
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", settings["HF_HUB_CACHE"])
    template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, hub.url)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
    for client in (hf_api.api, transformers_hub.hf_api()):
        monkeypatch.setattr(client, "endpoint", hub.url)
    monkeypatch.setattr(constants, "ENDPOINT", hub.url)
    yield hub
    hub.stop()


@pytest.fixture
def first(tiny):
    return tiny(tokenizer=True)


@pytest.fixture
def second(tiny):
    return tiny(tokenizer=True, seed=1)


def copy_with(source, folder, names):
    shutil.copytree(source, folder)
    for name in names:
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(f"The text of {name}")
    return folder


def in_parts(tiny, tmp_path):
    folder = copy_with(tiny(tokenizer=True, shard_size="200KB"), tmp_path / "parts", UNWANTED)
    index = folder / "model.safetensors.index.json"
    for number, shard in enumerate(sorted(folder.glob("model-0*"))):
        index.write_text(index.read_text().replace(shard.name, f"part-{number}.safetensors"))
        shard.rename(folder / f"part-{number}.safetensors")
    return folder


def edit_json(path, change):
    content = json.loads(path.read_text())
    change(content)
    path.write_text(json.dumps(content))


def assert_generates_as(model, reference):
    with Engine(model, device="cpu", max_model_len=32, max_batch_size=2) as engine:
        groups = engine.generate(random_prompts([9]), SamplingParams(max_tokens=3, ignore_eos=True))
    assert logprob_errors(reference, groups).max() < 1e-3


def from_pretrained():
    return AutoModelForCausalLM.from_pretrained(NAME), AutoTokenizer.from_pretrained(NAME)


def test_only_the_files_that_transformers_takes_are_fetched(hub, tiny, tmp_path):
    folder = copy_with(
        in_parts(tiny, tmp_path), tmp_path / "model", ["additional_chat_templates/tool_use.jinja"]
    )
    hub.push(NAME, folder)
    Engine(NAME, device="cpu", load_format="dummy", max_model_len=32, max_batch_size=2).close()
    assert not any("safetensors" in name for name in hub.downloads)
    assert_generates_as(NAME, load_reference(folder))
    spec, _, text, *_ = read_model(NAME, 1, {})
    ours = list(hub.downloads)
    shutil.rmtree(tmp_path / "cache")
    assert read_model(NAME, 1, {})[2].template_source == text.template_source  # fetched again
    shutil.rmtree(tmp_path / "cache")
    hub.downloads = []
    _, tokenizer = from_pretrained()
    assert sorted(ours) == sorted(hub.downloads)
    assert text.tokenizer.chat_template == tokenizer.chat_template
    assert tokenizer.chat_template["tool_use"].encode() in spec.description.values()


def test_a_config_may_name_its_weights(hub, first, second, tmp_path):
    folder = shutil.copytree(first, tmp_path / "model")
    shutil.copy(second / "model.safetensors", folder / "chosen.safetensors")
    edit_json(folder / "config.json", lambda config: config.update(transformers_weights="chosen.safetensors"))
    hub.push(NAME, folder)
    assert_generates_as(NAME, from_pretrained()[0])
    assert "model.safetensors" not in hub.downloads


def test_a_mirror_need_not_list_files(hub, tiny, tmp_path):
    folder = in_parts(tiny, tmp_path)
    hub.push(NAME, folder)
    hub.lists_files = False
    assert_generates_as(NAME, load_reference(folder))
    assert (
        read_model(NAME, 1, {})[2].tokenizer.chat_template
        == AutoTokenizer.from_pretrained(NAME).chat_template
    )


@pytest.mark.parametrize("offline", [True, False], ids=["offline", "unreachable"])
def test_the_cache_that_transformers_filled_is_enough(hub, tiny, tmp_path, monkeypatch, offline):
    commit = hub.push(NAME, copy_with(in_parts(tiny, tmp_path), tmp_path / "model", LICENCES))
    reference, tokenizer = from_pretrained()
    hub.stop()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", offline)
    monkeypatch.setattr("time.sleep", lambda _: pytest.fail("it waited for the hub"))
    assert_generates_as(NAME, reference)
    spec, _, text, *_ = read_model(NAME, 1, {})
    assert (spec.model, text.tokenizer.chat_template) == (f"{NAME}@{commit}", tokenizer.chat_template)


def test_a_revision_is_a_commit_a_branch_or_part_of_a_folders_name(
    hub, tiny, first, second, tmp_path, monkeypatch
):
    commit = hub.push(NAME, first)
    hub.push(NAME, tiny(seed=2), "refs/pr/1")  # which has no tokenizer
    hub.push(NAME, second)
    monkeypatch.chdir(tmp_path)
    shutil.copytree(first, f"{NAME}@main")
    expected = {"": second, f"@{commit}": first, "@refs/pr/1": tiny(seed=2), "@main": first}
    for suffix, folder in expected.items():
        assert_generates_as(NAME + suffix, load_reference(folder))
    shutil.copytree(first, NAME)
    with pytest.raises(RolloutError, match="is also a folder here"):
        Engine(f"{NAME}@{commit}", device="cpu")


def test_what_the_hub_does_not_supply_is_named(hub, first, tmp_path):
    hub.push(NAME, first)
    pickled = shutil.copytree(first, tmp_path / "pickled")
    (pickled / "model.safetensors").rename(pickled / "pytorch_model.bin")
    hub.push("owner/pickled", pickled)
    refusals = {
        "owner/absent": "Repository Not Found",
        f"{NAME}@absent": "Revision Not Found",
        f"{NAME}@": "no revision after its @",
        "owner/pickled": "saved as safetensors",
    }
    for name, message in refusals.items():
        with pytest.raises(RolloutError, match=message):
            Engine(name, device="cpu")
    hub.broken = {"chat_template.jinja"}  # without which the prompts would be others
    with pytest.raises(RolloutError, match="chat_template"):
        Engine(NAME, device="cpu")


@pytest.mark.parametrize("lists_files", [True, False])
def test_a_checkpoint_keeps_the_licence_and_names_its_base(hub, build, first, tmp_path, lists_files):
    kept = [*LICENCES, "preprocessor_config.json", *(RARE_LICENCES if lists_files else ())]
    commit = hub.push(NAME, copy_with(first, tmp_path / "model", [*kept, *UNWANTED]))
    hub.lists_files = lists_files
    (saved := tmp_path / "saved").mkdir()
    build(f"model.path={NAME}", "lora.rank=2").save(saved, weights_only=True)
    assert [(saved / name).read_text() for name in kept] == [f"The text of {name}" for name in kept]
    assert not set(UNWANTED) & set(hub.downloads)
    adapter = json.loads((saved / "adapter_config.json").read_text())
    assert (adapter["base_model_name_or_path"], adapter["revision"]) == (NAME, commit)


@pytest.mark.thorough
def test_an_adapter_is_a_model_and_both_it_and_its_base_are_pinned(hub, job, first, second, tmp_path):
    base_commit, adapter = hub.push(NAME, first), tmp_path / "adapter"
    reference = save_adapter(first, adapter)
    edit_settings(adapter, base_model_name_or_path=NAME)
    commit = hub.push("owner/adapter", adapter)
    assert_generates_as("owner/adapter", reference)
    with open_run(*job, "model.path=owner/adapter")[1].checkpoints.writing(RunState(1, 0, 0, {})):
        pass

    hub.push(NAME, second)
    edit_settings(adapter, revision=base_commit)
    (adapter / "chat_template.jinja").write_text("its own")
    hub.push("owner/adapter", adapter)
    assert_generates_as("owner/adapter", reference)
    assert read_model("owner/adapter", 1, {})[2].template_source == "its own"
    hub.stop()
    config, _ = open_run(*job, "model.path=owner/adapter")
    assert (config.model.path, config.lora.path) == (f"{NAME}@{base_commit}", f"owner/adapter@{commit}")


def open_run(*settings):
    models = PinnedModels()
    config, task = prepare(load_config("train", TrainConfig, settings), models)
    return config, RunFolder(config, task, models.names)


@pytest.fixture
def job(tiny, tmp_path):
    (tmp_path / "run").mkdir()
    return [
        *tiny_job(tiny, tmp_path / "rows.jsonl"),
        f"model.path={NAME}",
        f"output_dir={tmp_path}/run",
        "device=cpu",
    ]


def test_every_model_of_a_run_resumes_at_its_commit(hub, job, first, second, tmp_path):
    folders = {
        "model": first,
        "teacher": first,
        "classifier": save_classifier(tmp_path / "classifier", "qwen3"),
        "judge": save_judge(tmp_path / "judge", max_position_embeddings=1024),
    }
    pinned = {key: f"owner/{key}@{hub.push(f'owner/{key}', folder)}" for key, folder in folders.items()}
    job += ["algorithm=distillation", "teacher.path=owner/teacher@main", "reward=[classifier,judge]"]
    job += ["classifier.path=owner/classifier", "judge.path=owner/judge"]
    with open_run(*job)[1].checkpoints.writing(RunState(1, 0, 0, {})):
        pass
    recorded = json.loads((tmp_path / "run/checkpoints/step-1/run_state.json").read_text())["made_from"]
    assert sorted(recorded["commits"].values()) == sorted(pinned.values())

    [moved] = {hub.push(f"owner/{key}", second) for key in folders}
    for change in ([], [f"model.path={pinned['model']}"], []):
        config, run = open_run(*job, *change)
        assert ({key: getattr(config, key).path for key in folders}, run.resumed.step) == (pinned, 1)
    with pytest.raises(RolloutError, match=f"model.path was '{pinned['model']}' and is now '{NAME}@{moved}'"):
        open_run(*job, f"model.path={NAME}@main", "allow_changes=true")


def test_a_run_of_a_hub_model_goes_on_from_a_copy_of_it(hub, job, first, second):
    hub.push(NAME, first)
    with open_run(*job)[1].checkpoints.writing(RunState(1, 0, 0, {})):
        pass
    with pytest.raises(RolloutError, match="other weights"):
        open_run(*job, f"model.path={second}", "allow_changes=true")
    assert open_run(*job, f"model.path={first}")[1].resumed.step == 1


def test_a_run_that_recorded_no_commit_resumes_at_the_cached_one(hub, job, first, second, tmp_path, caplog):
    pinned = f"{NAME}@{hub.push(NAME, first)}"
    job += ["checkpoint.best=val/reward/mean"]
    _, run = open_run(*job)
    with run.checkpoints.writing(RunState(1, 0, 0, {})), run.best.writing(1, {"val/reward/mean": 0.5}):
        pass
    edit_json(run.path / "run_config.json", lambda stored: stored.pop("made_from"))
    for path in (run.path / "run_config.json", run.best.path / "best.json"):
        path.write_text(path.read_text().replace(pinned, NAME))
    named = f"{NAME}@{hub.push(NAME, second)}"
    shutil.copytree(run.path, tmp_path / "copy")
    config, run = open_run(*job)
    assert (config.model.path, run.resumed.step, run.best.record["value"]) == (pinned, 1, 0.5)
    config, run = open_run(*job, f"model.path={named}", f"output_dir={tmp_path}/copy")
    assert (config.model.path, run.resumed.step) == (named, 1)
    assert caplog.text.count(f"did not record the commit of {NAME}") == 1


def test_the_runs_of_a_sweep_share_a_commit(hub, job, first, second, monkeypatch):
    pinned, models = f"{NAME}@{hub.push(NAME, first)}", []

    def train_as_main_moves(config):
        models.append(config.model.path)
        hub.push(NAME, second)
        metrics = sweep.Run("", config).logs.metrics.path
        metrics.parent.mkdir(exist_ok=True)
        metrics.write_text('{"step": 0}\n')

    monkeypatch.setattr(sweep, "train", train_as_main_moves)
    assert [main(["train", "-m", *job, "seed=0,1"]) for _ in range(2)] == [0, 0]
    assert models == [pinned] * 4


def test_a_file_of_samples_is_continued_at_its_commit(hub, job, first, second, tmp_path):
    hub.push(NAME, first)
    output = tmp_path / "samples.jsonl"
    command = ["generate", f"model.path={NAME}", f"data.path={tmp_path}/rows.jsonl", f"output={output}"]
    command += ["device=cpu", "sampling.max_tokens=4"]
    assert main(command) == 0
    whole = output.read_bytes()
    output.write_bytes(whole[: len(whole) // 2])
    hub.push(NAME, second)
    assert main(command) == 0
    assert output.read_bytes() == whole


@pytest.mark.thorough
def test_no_process_of_a_resumed_run_follows_main(hub, job, first, second, tmp_path):
    commit = hub.push(NAME, copy_with(first, tmp_path / "model", ["LICENSE"]))
    job += ["algorithm.kl_coef=0.1", "trainer.learning_rate=1e-7", "steps=1"]
    _, run = open_run(*job, "steps=2")
    (run.path / "metrics.jsonl").write_text('{"step": 1}\n')  # it began, and saved no checkpoint
    hub.push(NAME, second)
    shutil.rmtree(tmp_path / "cache")
    train(run.path, *job)
    assert abs(read_metrics(run.path)[-1]["train/kl"]) < 1e-6
    assert [path.name for path in tmp_path.glob("cache/*/snapshots/*")] == [commit]
    assert (run.path / "checkpoints/step-1/LICENSE").exists()
