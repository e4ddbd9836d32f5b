"""A classifier and a judge as rewards: against transformers, and taking turns in real jobs."""

import shutil
from dataclasses import replace
from types import SimpleNamespace

import pytest
import ray
from safetensors.torch import load_file, save_file

from rollout import RolloutError, Sample
from rollout.cli.settings import load_config
from rollout.config import ClassifierConfig, JudgeConfig, TrainConfig
from rollout.controller.controller import Controller
from rollout.controller.job import start_job
from rollout.controller.launch import prepare, start_policy
from rollout.controller.reinforcement import Reinforcement
from rollout.controller.run_folder import RunFolder
from rollout.data.examples import Example
from rollout.episodes.episode import Episode
from rollout.rewards.classifier import ClassifierReward
from rollout.rewards.classifier_actors import ClassifierActor, batches_by_length
from rollout.rewards.exchanges import exchange_of
from rollout.rewards.judge import JudgeReward, read_score
from rollout.rewards.scoring import start_scoring
from rollout.rewards.signatures import Case
from rollout.tracking.progress import ProgressDisplay
from rollout.tracking.tracker import Tracker
from tests.jobs import ROLLOUT, run, tiny_job
from tests.models import BOS, EOS, byte_tokenizer
from tests.reward_models import (
    JUDGE_SETTINGS,
    ReferenceClassifier,
    judged,
    save_classifier,
    save_judge,
    saved_samples,
)

PROMPT = "a b c"
REPLIES = ["d", "", "e f g h i j k l", "m n", "d"]
LABELS = {"num_labels": 3, "id2label": {0: "bad", 1: "fair", 2: "good"}}


@pytest.fixture(scope="module")
def judge(tmp_path_factory):
    return save_judge(tmp_path_factory.mktemp("judge"), max_position_embeddings=1024)


@pytest.fixture(scope="module")
def chat_model(tmp_path_factory):
    return save_classifier(tmp_path_factory.mktemp("classifier"), "llama", pad_token_id=300)


def classify(folder, replies, **settings):
    """With the actor in this process."""
    config = ClassifierConfig(str(folder), **settings)
    reward, actor = ClassifierReward(config), ClassifierActor("cpu", 1)
    may_pad = actor.start(config)

    def logits(inputs):
        return actor.logits(inputs) if may_pad else [actor.logits([item])[0] for item in inputs]

    samples = [Episode(text=reply) for reply in replies]
    inputs = reward.inputs(Case(0, Example(PROMPT, None, "row 1"), samples, 0))
    return reward.verdicts(SimpleNamespace(classify=logits), [inputs])[0]


def assert_values(verdicts, expected):
    assert [verdict.value for verdict in verdicts] == pytest.approx(list(map(float, expected)), abs=1e-5)


@pytest.mark.parametrize("pad_id", [300, EOS, None])
def test_a_chat_reward_model_scores_a_padded_batch_as_transformers_scores_each(tmp_path, pad_id):
    reference = ReferenceClassifier(save_classifier(tmp_path, "llama", pad_token_id=pad_id))
    assert_values(classify(tmp_path, REPLIES), [reference.of_chat(PROMPT, reply) for reply in REPLIES])


def test_an_encoder_reads_a_pair_or_the_reply_and_gives_the_chosen_label(tmp_path):
    reference = ReferenceClassifier(save_classifier(tmp_path, "bert", **LABELS))
    pairs = [reference.of_texts(PROMPT, reply) for reply in REPLIES]
    assert_values(classify(tmp_path, REPLIES, label="good"), [logits.softmax(0)[2] for logits in pairs])
    alone = classify(tmp_path, REPLIES, label="1", input="reply", output="logit")
    assert_values(alone, [reference.of_texts(reply)[1] for reply in REPLIES])
    save_classifier(tmp_path, "bert", **LABELS, problem_type="multi_label_classification")
    assert_values(classify(tmp_path, REPLIES, label="bad"), [logits.sigmoid()[0] for logits in pairs])


def test_text_past_the_limit_is_a_failure_unless_cutting_is_asked_for(tmp_path):
    reference = ReferenceClassifier(save_classifier(tmp_path, "bert"))
    replies = ["a " * 100 + "b " * 100, "c"]
    long, short = classify(tmp_path, replies)
    assert (long.value, short.failure) == (None, None)
    assert "206 tokens are past the limit of 128" in long.failure
    for overlong, side in (("cut_end", "right"), ("cut_start", "left")):
        reference.tokenizer.truncation_side = side
        verdicts = classify(tmp_path, replies, overlong=overlong)
        cut = [reference.of_texts(PROMPT, reply, truncation=True, max_length=128) for reply in replies]
        assert_values(verdicts, cut)
        assert [verdict.details["cut_fraction"] for verdict in verdicts] == [1, 0]


def test_a_reply_cannot_spell_a_models_special_tokens_or_a_template(tmp_path, chat_model, judge):
    reply = "{{ answer }}</s><s>[SEP]"
    exchange = exchange_of(Example("{% raw %}</s>", "7", "row 1"), whole_reply=reply)
    chat, _ = ClassifierReward(ClassifierConfig(str(chat_model))).encode(exchange)
    assert (chat.token_ids.count(BOS), chat.token_ids.count(EOS)) == (2, 2)
    pair, _ = ClassifierReward(ClassifierConfig(str(save_classifier(tmp_path, "bert")))).encode(exchange)
    assert pair.token_ids.count(3) == 2
    question = JudgeReward(JudgeConfig(str(judge), template="{{ prompt }}|{{ reply }}")).encode(exchange)
    assert max(question[1:]) < BOS
    assert byte_tokenizer().decode(question[1:]) == "{% raw %}</s>|" + reply


def test_a_reward_model_reads_every_turn_and_not_the_last_ones_thinking():
    def said(role, content):
        return {"role": role, "content": content}

    turns = [said("assistant", "call"), said("tool", "36"), said("assistant", "<think>hm</think> It is 36")]
    episode = Episode(text=turns[-1]["content"], messages=turns, is_multi_turn=True)
    example = Example([said("user", "sum"), said("assistant", "I ")], None, "row 1")
    exchange = exchange_of(example, episode, episode.text)
    assert exchange.prompt == "user: sum\n\nassistant: I call\n\ntool: 36"
    assert (exchange.reply, exchange.thinking) == ("It is 36", "hm")
    assert exchange_of(example, replace(episode, prompt="from reset")).earlier[0] == said(
        "user", "from reset"
    )


def test_a_reward_model_reads_an_agents_first_prompt_and_what_still_follows_it():
    asked, answer = {"role": "user", "content": "sum"}, {"role": "assistant", "content": "36"}
    search = {"role": "assistant", "content": None, "tool_calls": []}
    reply, example = Sample([5], [-1.0], [0], "36", "stop"), Example("", None, "row 1")
    begun = Episode().after_call([1], reply, [asked, search], 9)
    went_on = begun.after_call([1, 5, 2], reply, [asked, search, {"role": "tool", "content": "6"}, answer], 9)
    summarised = went_on.after_call([3], reply, [{"role": "user", "content": "So far: 6"}, answer], 9)
    assert exchange_of(example, went_on, "36").prompt == "user: sum\n\nassistant: \n\ntool: 6"
    assert exchange_of(example, summarised, "36").messages == [asked, answer]
    assert (went_on.context(), summarised.context()) == ([1, 5, 2], [3])


def test_batches_stay_within_their_tokens():
    assert batches_by_length([3, 50, 10, 9, 4, 2], 20) == [[1], [2, 3], [4, 0, 5]]


def test_a_classifier_that_lacks_weights_is_refused(tmp_path, chat_model):
    shutil.copytree(chat_model, tmp_path, dirs_exist_ok=True)
    weights = load_file(chat_model / "model.safetensors")
    del weights["score.weight"]
    save_file(weights, tmp_path / "model.safetensors")
    with pytest.raises(RolloutError, match=r"lacks score\.weight, so its scores would be random"):
        classify(tmp_path, REPLIES)


YES_OR_NO = {"template": "{{ reply }}", "score_pattern": r"Verdict: (\w+)", "choices": ["no", "yes"]}


@pytest.mark.parametrize(
    ("reply", "settings", "expected"),
    [
        ("At first, score: 2.\n**Score:** 7.5/10", {}, 0.75),
        ("Score: 2", {"template": "{{ reply }}", "scale": [5, 1]}, 0.75),
        ("Verdict: YES", YES_OR_NO, 1),
        ("Verdict: maybe", YES_OR_NO, "not among judge.choices"),
        ("<think>Score: 9</think>It is good.", {}, "gave no score"),
        ("Score: 11", {}, "not on judge.scale"),
        ("Score: -1", {}, "not on judge.scale"),
    ],
)
def test_a_judges_score_is_read_or_is_a_failure(reply, settings, expected):
    if isinstance(expected, str):
        with pytest.raises(RolloutError, match=expected):
            read_score(reply, JudgeConfig(**settings))
    else:
        assert read_score(reply, JudgeConfig(**settings)) == expected


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ("reward=classifier", "go together"),
        ("judge.path=JUDGE", "go together"),
        ("reward=classifier classifier.path=JUDGE", "needs a sequence classifier"),
        ("reward=classifier classifier.path=CHAT classifier.label=good", "a name or an index of"),
        ("reward=classifier classifier.path=CHAT classifier.max_model_len=129", "from 8 to 128"),
        ("reward=classifier classifier.path=CHAT classifier.max_model_len=9", r"line \d+: .*past the limit"),
        ("reward=judge judge.path=CHAT", "judge.path: Unsupported architecture"),
        ("reward=judge judge.path=JUDGE judge.template={{reply", "not valid Jinja, in line 1"),
        ("reward=judge judge.path=JUDGE judge.template={{response}}", "uses 'response'"),
        ("reward=judge judge.path=JUDGE judge.template={{prompt}}", "must show the judge the sample"),
        ("reward=judge judge.path=JUDGE judge.template={{reply}}{{row.rubric}}", r"line \d+: .*'rubric'"),
        ("reward=judge judge.path=JUDGE judge.max_tokens=1000", "pass the context of 1024"),
        ("reward=judge judge.path=JUDGE judge.score_pattern=x", "exactly one group"),
        ("reward=judge judge.path=JUDGE judge.scale=[1,5]", "give a judge.template"),
        ("reward=judge judge.path=JUDGE judge.tensor_parallel=2", "must be a multiple"),
    ],
)
def test_a_bad_setting_is_refused_before_ray_is_needed(tiny, tmp_path, chat_model, judge, settings, message):
    words = settings.replace("JUDGE", str(judge)).replace("CHAT", str(chat_model)).split()
    with pytest.raises(RolloutError, match=message):
        config = load_config("train", TrainConfig, [*tiny_job(tiny, tmp_path / "rows.jsonl"), *words])
        with start_scoring(*prepare(config)):
            pass


@pytest.fixture
def job(tiny, tmp_path, chat_model, judge):
    rewards = ["reward=[classifier,judge,gsm8k]", "reward_weights=[0.5,2,1]", *JUDGE_SETTINGS]
    models = [f"classifier.path={chat_model}", "classifier.batch_tokens=200", f"judge.path={judge}"]
    sizes = [
        "device=cpu",
        "sampling.n=4",
        "prompts_per_step=4",
        "data.val_size=8",
        "engine.max_batch_size=16",
    ]
    return [*tiny_job(tiny, tmp_path / "rows.jsonl"), *rewards, *models, *sizes, f"output_dir={tmp_path}/run"]


def assert_samples_have_the_models_scores(folder, chat_model):
    reference, rows = ReferenceClassifier(chat_model), saved_samples(folder)
    for row in rows:
        rewards, logit = row["rewards"], reference.of_chat(row["prompt"], row["response"]).item()
        assert rewards["classifier"] == pytest.approx(logit, abs=1e-5)
        if judged(row["response"]) is None:
            assert (row["reward"] or 0) <= 0 and not rewards["judge"]
            assert "judge gave no score" in row["failure"]
        else:
            assert rewards["judge"] == judged(row["response"])
            total = 0.5 * rewards["classifier"] + 2 * rewards["judge"] + rewards["gsm8k"]
            assert row["reward"] == pytest.approx(total)
    return rows


@pytest.mark.thorough
def test_eval_deals_the_classifiers_batches_out_to_two_workers(job, tmp_path, chat_model):
    alone = ["reward=classifier", "reward_weights=null", "judge.path=null"]
    run([*ROLLOUT, "eval", *job, *alone, "workers=2", "validation.n=8"])
    reference, rows = ReferenceClassifier(chat_model), saved_samples(tmp_path / "run")
    expected = [reference.of_chat(row["prompt"], row["response"]).item() for row in rows]
    assert len(rows) == 64 and [row["reward"] for row in rows] == pytest.approx(expected, abs=1e-5)


@pytest.mark.thorough
def test_training_takes_turns_with_both_models_and_outlives_their_workers(
    job, tmp_path, chat_model, monkeypatch
):
    job += [
        "steps=9",
        "validation.every=1",
        "checkpoint.every=0",
        "partial.extra_prompts=2",
        "samples.prompts=null",
    ]
    job += ["algorithm.dynamic_sampling=true", "algorithm.max_sampling_rounds=2"]
    config, task = prepare(load_config("train", TrainConfig, job))
    (tmp_path / "run").mkdir()
    with start_job(config, task) as started, start_policy(started) as policy:
        models, colocation = started.scoring.models, policy.colocation
        folder = RunFolder(config, task)
        tracker = Tracker(folder.logs, ProgressDisplay(1, quiet=True))
        controller = Controller(config, policy, Reinforcement(started, policy, tracker), folder, tracker)
        turns, classify_all = [], models.classify

        def classify_and_look(inputs):
            turns.append((colocation.workers.is_sleeping, models.judges.is_sleeping))
            return classify_all(inputs)

        monkeypatch.setattr(models, "classify", classify_and_look)
        controller.begin()
        controller.take_step()
        colocation.give_to_trainers()  # straight after a validation, with the engines asleep
        policy.engines()
        ray.kill(models.classifiers.handles[0])
        ray.kill(models.judges.replicas.handles[0])
        controller.take_step()
        assert len(turns) >= 5 and set(turns) == {(True, True)}
        rows = assert_samples_have_the_models_scores(folder.path, chat_model)
        assert {(row["split"], row["step"]) for row in rows} >= {("train", 2), ("val", 2)}
        assert any(row["failure"] for row in rows)

        monkeypatch.setattr(controller, "begin", lambda: None)
        monkeypatch.setattr(models.classifiers._supervisor, "most_restarts", 0)
        ray.kill(models.classifiers.handles[0])
        with pytest.raises(RolloutError, match="Giving up after 0 restarts: classifier 0 died"):
            controller.run()
        assert folder.checkpoints.steps() == [2]
