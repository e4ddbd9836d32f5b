"""What a run leaves to look at: samples, the report in a real browser, and W&B's real client, offline."""

import json
import os
import pty
import shutil
import socket
import struct
import subprocess
import sys
import threading
from contextlib import suppress
from html.parser import HTMLParser
from statistics import fmean

import psutil
import pytest
import wandb
from wandb.proto.wandb_internal_pb2 import Record

from rollout.cli.main import main
from rollout.cli.settings import load_config
from rollout.config import TrainConfig
from rollout.tracking import wandb_run
from rollout.tracking.charts import line_chart
from tests.jobs import ROLLOUT, read_metrics, run, tiny_job

MARKUP = "</pre><script>document.title='ran'</script><img src=x onerror=alert(1)>{{ 7*7 }}\x1b[2J"
KEYS = ["first-key-of-the-judge", "renewed-key-0123", "given-by-the-shell-4567"]
REWARD = """
def compute_score(solution_str, ground_truth, token, **_):
    if sum(solution_str.encode()) % 4 == 0:
        print("Calling with", token, flush=True)
        raise ValueError(f"401 for ?key={token}: {ground_truth}")
    return {"score": sum(map(str.isdigit, solution_str)), "length": len(solution_str)}
"""
LOGGING = """
import sys
from rollout.cli.settings import load_config
from rollout.config import TrainConfig
from rollout.tracking import wandb_run

wandb_run.FINISH_TIMEOUT_S = 30
with wandb_run.open_wandb(load_config("train", TrainConfig, sys.argv[1:]), "abc") as log:
    for step in range(3):
        log.log(step, {"reward/mean": 1.0}, {})
"""
BREAKING = """
def compute_score(completions, trainer_state, **_):
    return [len(each) / (trainer_state.global_step != 2) for each in completions]
"""


@pytest.fixture(scope="module")
def finished(tiny, tmp_path_factory):
    """A run with LoRA on two workers that its reward stopped, and that was resumed once that was mended."""
    folder = tmp_path_factory.mktemp("tracked")
    job = tiny_job(tiny, folder / "rows.jsonl")
    rows = [{"question": f"{index}{MARKUP}", "answer": MARKUP} for index in range(40)]
    (folder / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    settings = ["device=cpu", "steps=4", "workers=2", "lora.rank=4", "algorithm=gspo", "sampling.n=4"]
    settings += ["reward=reward.py", "scoring.workers=1", "wandb.project=test", "wandb.mode=offline"]
    command = [*ROLLOUT, "train", *job, *settings, "scoring.max_failed_fraction=0.9", "output_dir=run"]
    command += ["reward_options.token=${oc.env:JUDGE}", "checkpoint.best=val/reward/mean"]
    first, renewed = ({**os.environ, "JUDGE": key, "OTHER_API_KEY": KEYS[2]} for key in KEYS[:2])
    command += [f"reward_options.other={KEYS[2]}"]
    (folder / "reward.py").write_text(BREAKING)
    stopped = subprocess.run(command, cwd=folder, capture_output=True, text=True, env=first)
    (folder / "reward.py").write_text(REWARD)
    return folder / "run", stopped, run(command, cwd=folder, env=renewed)


@pytest.mark.thorough
def test_a_key_from_the_environment_is_in_no_file_and_no_output(finished):
    folder, stopped, resumed = finished
    contents = {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}
    contents |= {"stopped": (stopped.stdout + stopped.stderr).encode(), "resumed": resumed.encode()}
    assert [name for name, content in contents.items() for key in KEYS if key.encode() in content] == []
    assert "Calling with ${oc.env:JUDGE}" in resumed
    pages = ("report.html", "report_samples/train-000004.html")
    for pattern in ("run_config.json", "samples/train-000004.jsonl", "wandb/*/*.wandb", *pages):
        assert b"${oc.env:JUDGE}" in contents[max(folder.glob(pattern))]


@pytest.mark.thorough
def test_a_failing_reward_stops_the_run_with_its_weights_saved(finished):
    _, stopped, resumed = finished
    assert stopped.returncode == 2
    assert "compute_score raised ZeroDivisionError: division by zero (reward.py, line 3)" in stopped.stderr
    assert "Resuming after step 2" in resumed
    assert "reward.py:compute_score has changed" in resumed
    assert "earn 0, or their group's lowest reward" in resumed
    assert "\\x1b[2J" in resumed
    assert "\x1b[2J" not in resumed


@pytest.mark.thorough
def test_saved_samples_add_up_to_the_metrics(finished):
    metrics = read_metrics(finished[0])[-1]
    rows = [*map(json.loads, (finished[0] / "samples/train-000004.jsonl").read_text().splitlines())]
    scored = [row for row in rows if not row["failure"]]
    assert 0 < metrics["reward/failures"] == len(rows) - len(scored)
    assert {row["reward"] for row in rows if row["failure"]} == {0}
    assert metrics["reward/mean"] == pytest.approx(fmean(row["reward"] for row in rows))
    assert metrics["reward/compute_score/length"] == pytest.approx(
        fmean(len(row["response"]) for row in scored)
    )
    assert metrics["train/tokens"] == sum(row["tokens"] for row in rows)
    assert metrics["mismatch/logprob_abs_max"] < 1e-3


def records_of(path):
    """W&B's log is in LevelDB's format: blocks of 32 KiB, in which a record may be split."""
    content, place, parts = path.read_bytes(), 7, b""
    while place < len(content):
        if (room := -place % 2**15) < 7:
            place += room
        _, length, kind = struct.unpack_from("<IHB", content, place)
        parts, place = parts + content[place + 7 : place + 7 + length], place + 7 + length
        if kind in (1, 4):
            yield Record.FromString(parts)
            parts = b""


@pytest.mark.thorough
def test_wandb_gets_metrics_config_and_samples_under_one_run(finished):
    paths = sorted(finished[0].glob("wandb/offline-run-*/*.wandb"))
    records = [record for path in paths for record in records_of(path)]
    starts = [record.run for record in records if record.HasField("run")]
    assert len(paths) == 2
    assert len({start.run_id for start in starts}) == 1
    assert {item.key: json.loads(item.value_json) for item in starts[0].config.update}["lora"]["rank"] == 4
    logged = [
        {item.key or "/".join(item.nested_key): json.loads(item.value_json) for item in record.history.item}
        for record in records
        if record.HasField("history")
    ]
    for row, expected in zip(logged, read_metrics(finished[0]), strict=True):
        assert {key: row[key] for key in expected} == expected
    table = json.loads((paths[1].parent / "files" / logged[-1]["samples/path"]).read_text())
    assert {row[0] for row in table["data"]} == {"train", "val"}
    assert "<script>" in table["data"][0][table["columns"].index("prompt")]


@pytest.mark.parametrize("trouble", ["dies", "hangs", "cannot connect"])
def test_trouble_with_wandb_never_reaches_training(tmp_path, monkeypatch, caplog, trouble):
    config = load_config("train", TrainConfig, ["wandb.project=test", f"output_dir={tmp_path}"])
    start, started, released = wandb.init, threading.Event(), threading.Event()

    def troubled(mode, **options):
        if trouble == "hangs":
            return released.wait() and None
        if trouble == "cannot connect" and mode != "offline":
            raise wandb.errors.CommError("no route")
        result = start(mode="offline", **options)
        if trouble == "dies":
            [service] = [each for each in psutil.Process().children() if "wandb-core" in each.name()]
            service.kill()
        started.set()
        return result

    monkeypatch.setattr(wandb, "init", troubled)
    monkeypatch.setattr(wandb_run, "FINISH_TIMEOUT_S", 60 if trouble == "cannot connect" else 2)
    with wandb_run.open_wandb(config, "abc") as log:
        assert trouble == "hangs" or started.wait(60)
        for step in range(3):
            log.log(step, {"reward/mean": 1.0}, {})
    released.set()
    if trouble == "cannot connect":
        assert "no route), so it logs offline" in caplog.text
        assert sum(each.HasField("history") for each in records_of(*tmp_path.glob("wandb/off*/*.wandb"))) == 3
    else:
        assert caplog.text.count("Training goes on") == 1
    with suppress(Exception):
        wandb.teardown()


@pytest.fixture
def new_user(tmp_path):
    """The environment of one who has never logged in, with W&B's server at a port that refuses."""
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{closed.getsockname()[1]}"
        yield {
            "HOME": str(tmp_path),
            "TERM": "xterm",
            "WANDB_BASE_URL": url,
            "WANDB_ERROR_REPORTING": "false",
        }


@pytest.mark.thorough
def test_without_a_key_wandb_logs_offline_and_asks_nothing_of_the_terminal(tmp_path, new_user):
    command = [sys.executable, "-c", LOGGING, "wandb.project=test", f"output_dir={tmp_path}"]
    screen, terminal = pty.openpty()
    with open(screen, "rb", buffering=0) as output:
        status = subprocess.call(
            command, stdin=terminal, stdout=terminal, stderr=terminal, env=new_user, timeout=90
        )
        os.close(terminal)
        shown = output.read(2**16).decode()
    assert status == 0
    assert f"Run `wandb login`, then send the run with `wandb sync {tmp_path}/wandb/offline-run-*`" in shown
    assert "choice" not in shown
    assert sum(each.HasField("history") for each in records_of(*tmp_path.glob("wandb/off*/*.wandb"))) == 3


@pytest.mark.parametrize(
    ("mode", "variables", "lacks"),
    [
        ("online", {"WANDB_MODE": "offline"}, True),
        ("online", {"WANDB_MODE": "offline", "WANDB_API_KEY": "0" * 40}, False),
        (None, {"WANDB_MODE": "offline"}, False),
        ("offline", {}, False),
    ],
)
@pytest.mark.thorough
def test_a_login_is_needed_only_online(new_user, monkeypatch, mode, variables, lacks):
    for name in [name for name in os.environ if name.startswith(("WANDB_", "NETRC", "XDG_"))]:
        monkeypatch.delenv(name)
    for name, value in (new_user | variables).items():
        monkeypatch.setenv(name, value)
    try:
        assert wandb_run._lacks_login(mode) == lacks
    finally:
        wandb.teardown()


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)

    def handle_data(self, data):
        self.text += data


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium")
@pytest.mark.thorough
def test_in_a_browser_the_report_shows_text_as_text(finished, tmp_path):
    flags = ["--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"]
    flags += ["--disable-background-networking", "--disable-component-update", f"--user-data-dir={tmp_path}"]
    flags += ["--host-resolver-rules=MAP * ~NOTFOUND", *["--no-sandbox"] * (os.geteuid() == 0)]
    command = ["chromium", *flags, "--dump-dom", (finished[0] / "report.html").as_uri()]
    page = Page(subprocess.run(command, capture_output=True, text=True, timeout=120, check=True).stdout)
    assert not {"script", "img", "link"} & set(page.tags)
    metrics = {key for row in read_metrics(finished[0]) for key in row} - {"step"}
    assert page.tags.count("polyline") == 10 + len(metrics)
    assert MARKUP.replace("\x1b", "\\x1b") in page.text
    for words in (
        "After step 4",
        "Entropy",
        "Mismatch",
        "engine:",
        "trainer:",
        "Best",
        "Worst",
        "Not scored",
    ):
        assert words in page.text


@pytest.mark.thorough
def test_the_report_can_be_written_again(finished, tmp_path, capsys):
    folder = shutil.copytree(finished[0], tmp_path / "run", ignore=shutil.ignore_patterns("wandb", "*.html"))
    assert main(["report", str(folder)]) == 0
    assert (folder / "report.html").read_text() == (finished[0] / "report.html").read_text()
    assert main(["report", str(folder / "samples")]) == 2
    assert "has no steps" in capsys.readouterr().err


def test_a_chart_spans_its_values_and_leaves_gaps_out():
    rows = [{"step": 0, "x": -1.0}, {"step": 5, "x": None}, {"step": 10, "x": 4}]
    chart = line_chart("", {"line": "x"}, rows)
    assert chart.lines == {"line": [(62, 196), (468, 10)]}
    assert [label for _, label in chart.y_ticks] == ["-1", "0", "1", "2", "3", "4"]
    assert line_chart("", {"line": "absent"}, rows) is None
