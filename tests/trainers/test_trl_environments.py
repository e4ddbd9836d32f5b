"""One class, unchanged, in TRL's `environment_factory` and in `episodes.tools`. Use `scripts/test trl`."""

import json

from datasets import Dataset
from trl import GRPOConfig, GRPOTrainer
from trl.chat_template_utils import qwen3_chat_template

from tests.agents import sample_environments
from tests.agents.playing import episodes_of, play
from tests.jobs import train_on_all
from tests.models import byte_tokenizer, save_tiny_model

ROW = {"prompt": [{"role": "user", "content": "Count."}], "target": 5}


def call(amount):
    return f'<tool_call>\n{{"name": "step", "arguments": {{"amount": {amount}}}}}\n</tool_call>'


def scripts():
    return [[call(2), call(3), "Done"], [call(1), "Done"]]


def test_the_prompt_the_results_the_state_and_the_reward_are_trls(tmp_path, monkeypatch):
    model = save_tiny_model(tmp_path / "model", "qwen3", max_position_embeddings=4096)
    tokenizer = byte_tokenizer()
    tokenizer.add_special_tokens({"eos_token": "<|im_end|>", "pad_token": "</s>"})
    tokenizer.chat_template = qwen3_chat_template
    tokenizer.save_pretrained(model)
    theirs, prompts, turns = {}, [], scripts()

    def observe(completions, environments, **_):
        theirs["results"] = [results_in(messages) for messages in completions]
        theirs["totals"] = [instance.total for instance in environments]
        return [0.0] * len(completions)

    def recite(prompt_ids, *_, **__):
        prompts.append(prompt_ids)
        replies = [script.pop(0) + "<|im_end|>" for script in turns if script]
        return tokenizer(replies, add_special_tokens=False)["input_ids"], None, None

    settings = {"per_device_train_batch_size": 2, "num_generations": 2, "max_completion_length": 900}
    trainer = GRPOTrainer(
        str(model),
        observe,
        GRPOConfig(tmp_path / "trl", max_steps=1, use_cpu=True, bf16=False, report_to="none", **settings),
        Dataset.from_list([ROW]),
        environment_factory=sample_environments.Tally,
    )
    monkeypatch.setattr(trainer, "_generate_single_turn", recite)
    trainer.train()

    (tmp_path / "rows.jsonl").write_text(json.dumps(ROW))
    job = train_on_all(tmp_path / "rows.jsonl")
    job += [f"episodes.tools=[{sample_environments.__file__}:Tally]", "reward=environment"]
    turns = scripts()
    with episodes_of(model, *job, "sampling.max_tokens=900") as (config, task, dialogue):
        [ours] = play(
            dialogue, task.train, config.sampling.params(n=2), lambda _, sample: turns[sample].pop(0)
        )
    assert [episode.prompt_ids for episode in ours] == prompts[0]
    assert [results_in(episode.messages) for episode in ours] == theirs["results"] == [["2", "5"], ["1"]]
    assert [episode.environment_state["total"] for episode in ours] == theirs["totals"]
    assert [episode.environment_reward for episode in ours] == [1, 0]
    assert trainer.state.log_history[-1]["rewards/Tally/mean"] == 0.5


def results_in(messages):
    return [message["content"] for message in messages if message["role"] == "tool"]
