"""Episodes, partial rollouts and the server on a GPU."""

import pytest

from tests.agents.scripted import ANSWER, CALL, GREETING, ids_of
from tests.agents.servers import serving
from tests.agents.test_episodes import settings
from tests.jobs import tiny_job, train
from tests.models import leaked_pages, load_reference, reference_logprobs

pytestmark = pytest.mark.gpu


def test_the_trainer_agrees_on_an_episode_with_a_tool_turn(scripted, tmp_path):
    job = [*settings(scripted, tmp_path, ("sum", "36")), "device=cuda", "episodes.tools=[calculator]"]
    row = train(tmp_path / "run", *job, "sampling.top_k=1", "sampling.n=2", "prompts_per_step=2", "steps=1")[
        1
    ]
    assert row["train/tokens"] == 4 * (len(ids_of(CALL + ANSWER)) + 2)
    assert (row["reward/mean"], row["episode/turns_mean"]) == (1, 2)
    assert row["mismatch/logprob_abs_max"] < 0.03


def test_partial_rollouts_with_ppo_and_lora(tiny, tmp_path):
    job = [*tiny_job(tiny, tmp_path / "rows.jsonl"), "steps=5", "prompts_per_step=3", "sampling.n=2"]
    job += ["partial.extra_prompts=3", "sampling.max_tokens=150", "sampling.stop=[a,b,c,d,e]"]
    rows = train(tmp_path / "run", *job, "algorithm=ppo", "algorithm.updates_per_step=1", "lora.rank=4")[1:]
    assert max(row["partial/staleness_max"] for row in rows) > 0
    assert 0 < max(row.get("mismatch/logprob_abs_mean", 0) for row in rows) < 0.03


def test_the_server_before_and_after_a_sleep(scripted):
    prompt = ids_of(f"<s>user:hi</s>|<s>assistant:{GREETING}")
    exact = reference_logprobs(load_reference(scripted), prompt[:1], prompt[1:]).tolist()
    with serving(scripted, "device=cuda", "engine.max_batch_size=8") as server:
        for _ in range(2):
            request = {"model": "m", "temperature": 0, "logprobs": True, "top_logprobs": 3}
            [choice] = server.client.chat.completions.create(
                messages=[{"role": "user", "content": "hi"}], **request
            ).choices
            assert choice.message.content == "Hi, 世界. Bye"
            for token in choice.logprobs.content:
                assert token.top_logprobs[0].logprob == pytest.approx(token.logprob, abs=1e-3)
            echo = server.client.completions.create(
                model="m", prompt=prompt, echo=True, logprobs=1, max_tokens=0
            )
            assert echo.choices[0].logprobs.token_logprobs[1:] == pytest.approx(exact, abs=0.03)
            assert server.http.post("/sleep").is_success
            assert server.http.post("/wake_up").is_success
        assert leaked_pages(server.engine) == 0
