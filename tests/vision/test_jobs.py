"""Every command on rows with images, and episodes that are shown some."""

import base64
import io
import json
import re
import shutil

import pytest
import torch
from PIL import Image

from rollout import Engine, SamplingParams
from rollout.cli.main import main
from rollout.episodes.observations import as_content
from rollout.images.stored import StoredImage
from rollout.images.thumbnails import as_shown
from tests.agents.playing import episodes_of, play, tool_call
from tests.jobs import ROLLOUT, read_metrics, run, train
from tests.training.local_run import local_run
from tests.training.test_named_sets import write_rows
from tests.vision.families import IMAGE, TALL, WIDE, chat, data_url, picture

CODE = '''
from tests.vision.families import TALL, WIDE, picture


def photograph():
    """Takes a photo."""
    return ["Here: ", TALL]


class Slides:
    def __init__(self, row):
        self.shown = 0

    def reset(self):
        return WIDE

    def step(self, text):
        self.shown += 1
        return ["Next: ", picture(24, 16, len(text))], len(text), self.shown == 3


def brightness(completions, images, **_):
    return [len(text) + own[0].open().getpixel((0, 0))[0] for text, own in zip(completions, images)]
'''


def image_of(row):
    return picture(16 + 8 * (row % 3), 24, row)


@pytest.fixture
def job(seeing, tmp_path):
    (tmp_path / "code.py").write_text(CODE)
    for row in range(12):
        image_of(row).save(tmp_path / f"{row}.png")
    rows = [{"prompt": "<image>Which?", "images": [f"{row}.png"], "answer": "7"} for row in range(12)]
    files = [
        f"data.{split}={write_rows(tmp_path / f'{split}.jsonl', part)}"
        for split, part in (("train", rows[:9]), ("val", rows[9:]))
    ]
    sizes = ["steps=2", "prompts_per_step=3", "sampling.n=4", "sampling.max_tokens=6"]
    return [f"model.path={seeing()}", "device=cpu", *files, *sizes, "trainer.learning_rate=1e-3"]


def assert_learns_on_what_was_drawn(folder):
    rows = read_metrics(folder)[1:]
    assert len(rows) == 2
    assert all(row["train/grad_norm"] > 0 and row["mismatch/logprob_abs_max"] < 1e-4 for row in rows)


def thumbnail_sizes(folder):
    pages = "".join(path.read_text() for path in folder.rglob("*.html"))
    found = re.findall(r'<img src="data:image/jpeg;base64,([^"]+)"', pages)
    return {Image.open(io.BytesIO(base64.b64decode(each))).size for each in found}


def test_ppo_with_a_reference_and_a_reward_that_reads_the_image(job, tmp_path):
    settings = ["algorithm=ppo", "algorithm.kl_coef=0.1", f"reward={tmp_path}/code.py:brightness"]
    with local_run([*job, *settings, f"output_dir={(folder := tmp_path / 'run')}"]) as controller:
        controller.run()
    assert_learns_on_what_was_drawn(folder)
    assert thumbnail_sizes(folder) == {(16, 24), (24, 24), (32, 24)}
    assert (folder / "samples/train-000001.jsonl").read_text().count("data:image/jpeg") == 3


def test_only_a_thumbnail_is_shown_as_an_image():
    row = {"prompt": [{"images": ["a", "b"]}], "thumbnails": {"a": "http://127.0.0.1:9/a.jpg"}}
    assert as_shown([row])[0]["prompt"] == [{"images": ["", ""]}]


@pytest.mark.thorough
def test_an_environment_shows_images(job, tmp_path):
    episodes = [
        f"episodes.environment={tmp_path}/code.py:Slides",
        "reward=environment",
        "sampling.max_tokens=200",
    ]
    train(folder := tmp_path / "run", *job, *episodes, f"sampling.stop=[{','.join('abcdefghijklmopqrstu')}]")
    assert_learns_on_what_was_drawn(folder)
    assert read_metrics(folder)[1]["episode/turns_mean"] == 3
    assert {(24, 16), WIDE.size} <= thumbnail_sizes(folder)


@pytest.mark.thorough
def test_a_tool_returns_an_image(job, seeing, tmp_path):
    template = (seeing() / "chat_template.jinja").read_text()
    with_tools = "{% if tools %}<tool_call>{{ tools[0].function.name }}{% endif %}" + template
    model = shutil.copytree(seeing(), tmp_path / "model")
    (model / "chat_template.jinja").write_text(with_tools)
    settings = [*job[1:], f"episodes.tools=[{tmp_path}/code.py:photograph]", "sampling.max_tokens=200"]
    replies = iter([tool_call("photograph"), "7"])
    with episodes_of(model, *settings) as (config, task, dialogue):
        [[episode]] = play(dialogue, task.train[:1], config.sampling.params(n=1), lambda *_: next(replies))
    assert episode.images == (task.train[0].example.images[0], StoredImage.of(TALL))
    assert episode.token_ids.count(IMAGE) == 12


def test_an_observations_text_stays_text():
    assert as_content("⟨image⟩") == {"content": "<image>"}
    found = {"type": "image", "url": "http://127.0.0.1:9/cat.png"}
    assert as_content(found) == {"content": json.dumps(found)}
    part = {"type": "image_url", "image_url": {"url": data_url(WIDE)}}
    assert as_content(["A", part]) == {"content": "A⟨image⟩", "images": [StoredImage.of(WIDE)]}


def test_generate_on_a_file(job, seeing, tmp_path):
    files = [f"data.path={tmp_path}/val.jsonl", f"output={tmp_path}/out.jsonl"]
    assert (
        main(["generate", *job[:2], *files, "sampling.temperature=0", "sampling.max_tokens=6", "--json"]) == 0
    )
    lines = map(json.loads, (tmp_path / "out.jsonl").read_text().splitlines())
    chats = [chat(image_of(row), "Which?") for row in range(9, 12)]
    groups = Engine(seeing(), device="cpu").generate(chats, SamplingParams(temperature=0, max_tokens=6))
    assert [line["samples"][0]["token_ids"] for line in lines] == [
        each.samples[0].token_ids for each in groups
    ]


@pytest.mark.thorough
def test_supervised_training(job, reference, tmp_path):
    rows = train(tmp_path / "run", *job, "algorithm=sft")
    reply = reference().processor.tokenizer.encode("7</s>", add_special_tokens=False)
    logprobs = [reference().logprobs(chat(image_of(row), "Which?"), reply) for row in range(9, 12)]
    assert rows[0]["val/loss"] == pytest.approx(-torch.cat(logprobs).mean().item(), abs=1e-4)
    assert rows[-1]["val/loss"] < rows[0]["val/loss"]


def test_the_dry_run_counts_the_towers(job, capsys):
    for images, rows in (("true", 2), ("false", 0)):
        assert main(["train", "--dry-run", *job, "gpu_memory_gib=20", f"engine.images={images}"]) == 0
        assert capsys.readouterr().out.count("vision tower") == rows


@pytest.mark.thorough
def test_partial_rollouts_with_a_trained_tower_are_resumed_and_evaluated(job, tmp_path):
    settings = [*job, f"reward={tmp_path}/code.py:brightness", "trainer.freeze_vision_tower=false"]
    settings += ["partial.extra_prompts=2", "sampling.max_tokens=60", "sampling.stop=[a,b,c,d,e,f]"]
    train(tmp_path / "run", *settings, "checkpoint.every=1")
    shutil.rmtree(tmp_path / "run/checkpoints/step-2")
    rows = train(tmp_path / "run", *settings)
    assert_learns_on_what_was_drawn(tmp_path / "run")
    assert rows[-1]["partial/stale_fraction"] > 0
    run(
        [
            *ROLLOUT,
            "eval",
            *settings,
            f"model.path={tmp_path}/run/checkpoints/step-2",
            f"output_dir={tmp_path}/eval",
        ]
    )
    assert read_metrics(tmp_path / "eval")[-1]["val/reward/mean"] == rows[-1]["val/reward/mean"]
