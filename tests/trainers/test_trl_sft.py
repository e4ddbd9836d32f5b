"""Supervised training against TRL's SFTTrainer, and its targets against TRL's marked templates."""

import json
import random
import re
from pathlib import Path

import pytest
import trl
from datasets import Dataset
from transformers import AutoTokenizer
from trl import SFTConfig, SFTTrainer

from rollout import TokenSequence
from rollout.cli.settings import load_config
from rollout.config import TrainConfig
from rollout.controller.task import load_task
from rollout.engine.text import TextCodec
from rollout.models.registry import read_config
from tests.jobs import train
from tests.models import byte_tokenizer, load_reference, save_tiny_model
from tests.supervised.test_targets import CHAT, TOOL, WITH_A_CALL, assistant, runs, user

FOLDER = Path(trl.__file__).parent / "chat_templates"
MARK = re.compile(r"<[|\uff5c][^<>\s]+>|<\w+\|>|\[/?[A-Z_]{4,}\]|<\w+_of_\w+>|</?think>")
THINKING = [
    user("Q1"),
    assistant("A1", reasoning_content="T1"),
    user("Q2"),
    assistant("<think>\nT2\n</think>\n\nA2"),
]
CALLING = [
    WITH_A_CALL[0],
    assistant("", tool_calls=[{"function": {"name": "add", "arguments": {"x": 1}}}]),
    *WITH_A_CALL[2:],
]
STEPS, ROWS_PER_STEP, LEARNING_RATE = 6, 4, 3e-3


def tokenizer_with(template):
    tokenizer = byte_tokenizer()
    tokenizer.chat_template = (FOLDER / f"{template}.jinja").read_text()
    tokenizer.add_tokens(sorted(set(MARK.findall(tokenizer.chat_template))), special_tokens=True)
    return tokenizer


@pytest.mark.parametrize(
    ("template", "chat"),
    [
        *(
            (name, CHAT)
            for name in ["cohere", "cohere2", "gemma3", "llama3", "llama3_2", "mistral_nemo", "phi4"]
        ),
        *((name, CHAT) for name in ["qwen2_5", "qwen3", "qwen3_5_nothink", "smollm2", "tinyllama"]),
        *((name, THINKING) for name in ["qwen3", "qwen3_5_think", "qwen3_thinking_2507"]),
        *((name, CALLING) for name in ["llama3_1", "qwen2_5", "qwen3", "qwen3_5_nothink", "qwen3_coder"]),
    ],
)
def test_an_unmarked_template_gives_the_tokens_and_targets_of_trls_marked_one(template, chat):
    tokenizer, tools = tokenizer_with(template), [TOOL] if chat is CALLING else None
    ours = TokenSequence.from_messages(chat, tokenizer, tools=tools)
    marked = (FOLDER / f"{template}_training.jinja").read_text()
    encoded = tokenizer.apply_chat_template(
        chat, tools, chat_template=marked, return_assistant_tokens_mask=True
    )
    theirs = TokenSequence(encoded["input_ids"], encoded["assistant_masks"])
    assert tokenizer.decode(ours.token_ids) == tokenizer.decode(theirs.token_ids).rstrip("\n")
    # TRL also trains the line break after the end mark, which no model ever generates.
    assert runs(ours, tokenizer)[1::2] == [text.rstrip("\n") for text in runs(theirs, tokenizer)[1::2]]


def test_the_losses_follow_sft_trainers_also_across_a_resume(tmp_path):
    model, rng = save_tiny_model(tmp_path / "model", "qwen3"), random.Random(0)
    tokenizer_with("llama3").save_pretrained(model)
    with (tmp_path / "chats.jsonl").open("w") as file:
        for row in range(32):
            turns = [
                (f"Count {row}.", "1 2 3 4 5 6 7 8 9"[: rng.randrange(1, 18, 2)]) for _ in range(1 + row % 3)
            ]
            messages = [message for asked, said in turns for message in (user(asked), assistant(said))]
            print(json.dumps({"messages": messages}), file=file)
    job = [
        *(
            "algorithm=sft",
            f"model.path={model}",
            f"data.train={tmp_path / 'chats.jsonl'}",
            "model.dtype=float32",
        ),
        *(f"prompts_per_step={ROWS_PER_STEP}", f"trainer.learning_rate={LEARNING_RATE}", "device=cpu"),
    ]
    train(tmp_path / "run", *job, "steps=2")
    ours = train(tmp_path / "run", *job, f"steps={STEPS}")

    task = load_task(load_config("train", TrainConfig, job), TextCodec(model, read_config(model)), 512)
    in_order = task.problems_after(0, STEPS * ROWS_PER_STEP, seed=0)
    config = SFTConfig(
        str(tmp_path / "trl"),
        assistant_only_loss=True,
        max_steps=STEPS,
        per_device_train_batch_size=ROWS_PER_STEP,
        per_device_eval_batch_size=len(task.val),
        train_sampling_strategy="sequential",
        learning_rate=LEARNING_RATE,
        lr_scheduler_type="constant",
        bf16=False,
        use_cpu=True,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
    )
    train_rows, val_rows = (
        Dataset.from_list([each.example.row for each in rows]) for rows in (in_order, task.val)
    )
    trainer = SFTTrainer(
        load_reference(model),
        config,
        train_dataset=train_rows,
        eval_dataset=val_rows,
        processing_class=AutoTokenizer.from_pretrained(model),
    )
    trainer.train()
    for name in ("loss", "grad_norm"):
        expected = [row[name] for row in trainer.state.log_history[:STEPS]]
        assert [row[f"train/{name}"] for row in ours[1:]] == pytest.approx(expected, rel=1e-4)
    assert ours[-1]["val/loss"] == pytest.approx(trainer.evaluate()["eval_loss"], rel=1e-4)
    assert ours[-1]["val/loss"] < ours[0]["val/loss"] / 2
