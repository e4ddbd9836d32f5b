"""A user's script for TRL, for `torchrun` or `accelerate launch`. Takes MODEL FOLDER RUN...

It trains in bfloat16 on the GPUs that it can see, and in float32 on the CPU if there are none.
"""

import os
import sys
from unittest.mock import patch

import torch
import torch.distributed as dist
from datasets import Dataset
from peft import LoraConfig
from transformers import AutoTokenizer
from trl import GRPOConfig, GRPOTrainer
from trl.trainer import grpo_trainer

from rollout import RolloutError
from rollout.weights.layout import SentChecksums
from tests.trainers.common import QUESTIONS, frozen_weights, letter_share, messages, reporting_syncs
from tests.trainers.launches import allow_fsdp_on_cpu, is_sharded, write_report
from trainer_adapters.trl import use_rollout_engine

MODEL, FOLDER, *CHOSEN = sys.argv[1:]
ON_GPU = torch.cuda.is_available()
SETTINGS = {
    "use_vllm": True,
    "vllm_enable_sleep_mode": True,
    "vllm_gpu_memory_utilization": 0.1,
    "max_steps": 3,
    "per_device_train_batch_size": 4,
    "num_generations": 8,  # so each prompt's samples span two processes
    "per_device_eval_batch_size": 4,
    "num_generations_eval": 2,
    "max_completion_length": 12,
    "temperature": 0.8,
    "learning_rate": 3e-3,
    "lr_scheduler_type": "constant",
    "gradient_checkpointing": False,
    "bf16": ON_GPU,
    "use_cpu": not ON_GPU,
    "logging_steps": 1,
    "save_strategy": "no",
    "report_to": "none",
}


def rows(questions):
    return Dataset.from_list([{"prompt": messages(question)} for question in questions])


def build(tensor_parallel, trainer_options=None, **changes):
    def reward(completions, completion_ids, **_):
        trainer.drawn.append(completion_ids)
        return [letter_share(completion[0]["content"]) for completion in completions]

    config = GRPOConfig(FOLDER, vllm_tensor_parallel_size=tensor_parallel, **SETTINGS | changes)
    trainer = GRPOTrainer(
        MODEL, reward, config, rows(QUESTIONS), rows(QUESTIONS[:5]), **trainer_options or {}
    )
    trainer.drawn = []
    return trainer


def train(trainer):
    trainer.train()
    rollout = trainer.vllm_generation.rollout
    rollout.engine.close()
    return {
        "log": trainer.state.log_history,
        "drawn": trainer.drawn,
        "syncs": rollout.engine.weight_version,
        "tensor_parallel": rollout.group.size() if rollout.group else 1,
        "sharded": is_sharded(trainer.model),
        "device": trainer.model.device.type,
        "backend": dist.get_backend(),
    }


def lora(tensor_parallel):
    adapters = LoraConfig(r=8, lora_alpha=64, target_modules="all-linear")
    changes = {"eval_strategy": "steps", "eval_steps": 2, "learning_rate": 1e-3}
    trainer = build(tensor_parallel, {"peft_config": adapters}, vllm_enable_sleep_mode=False, **changes)
    before, carried = frozen_weights(trainer.model), []
    with patch.object(SentChecksums, "result", reporting_syncs(carried.append)):
        result = train(trainer) | {"carried": carried}
    after = {
        name: weight.full_tensor() if result["sharded"] else weight
        for name, weight in frozen_weights(trainer.model).items()
    }
    torch.testing.assert_close(after, before, atol=0, rtol=0, check_device=False, check_dtype=False)
    return result


def look_up(word: str) -> str:
    """Looks a word up.

    Args:
        word: The word.
    """
    return word


def parse_with_tool_calls(tokenizer, ids, **_):
    """A random model calls no tools. Here the last process's samples do, and the others' never."""
    message = {"role": "assistant", "content": tokenizer.decode(ids)}
    if dist.get_rank() == dist.get_world_size() - 1 and ids[0] % 4:
        call = {"name": "look_up", "arguments": {"word": "x"}}
        message["tool_calls"] = [{"type": "function", "function": call}]
    return message


def tools(tensor_parallel):
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    tokenizer.chat_template = "{% for message in messages %}{{ message }}</s>{% endfor %}"
    tokenizer.response_template = {"parsed": "by parse_with_tool_calls"}
    trainer = build(
        tensor_parallel,
        {"tools": [look_up], "processing_class": tokenizer},
        max_steps=2,
        max_completion_length=200,
        max_tool_calling_iterations=2,
        generation_kwargs={"max_tokens": 8},
    )
    with patch.object(grpo_trainer, "parse_response", parse_with_tool_calls):
        return train(trainer)


def refusal_of(function, *arguments):
    try:
        function(*arguments)
    except RolloutError as error:
        return str(error)
    return None


def refusals():
    """The last process alone causes those of `generate`. The next run shows that no process hung."""
    generation = build(2, vllm_enable_sleep_mode=False).vllm_generation
    is_last = dist.get_rank() == dist.get_world_size() - 1
    found = {
        "image": refusal_of(generation.generate, [[1]], [["an image"]] if is_last else None, 1),
        "long": refusal_of(generation.generate, [[1] * (600 if is_last else 1)], None, 1),
        "size": refusal_of(build, 3),
    }
    if is_last:
        generation.rollout.engine.update_weights(
            (name, weight + 1) for name, weight in generation.model.named_parameters()
        )
    found["weights"] = refusal_of(generation.generate, [[1]], None, 1)
    with patch.object(dist, "get_backend", lambda _: "nccl"), patch.dict(os.environ, NCCL_GRAPH_REGISTER="1"):
        found["nccl"] = refusal_of(build, 2)
    return found


RUNS = {
    "refusals": refusals,
    "data_parallel": lambda: train(build(1)),
    "tensor_parallel": lambda: train(build(2, eval_strategy="steps", eval_steps=3)),
    "tensor_parallel_again": lambda: train(build(2)),
    "own_seed": lambda: train(build(1, max_steps=1, generation_kwargs={"seed": 7})),
    "lora": lambda: lora(2),
    "tools": lambda: tools(2),
    "data_parallel_tools": lambda: tools(1),
}

if not ON_GPU:
    allow_fsdp_on_cpu()
elif torch.cuda.device_count() == 1:  # the processes share it, as if each had a host of its own
    os.environ["LOCAL_RANK"] = "0"
use_rollout_engine(poison_on_wake=True)
results = {name: RUNS[name]() for name in CHOSEN}
write_report(FOLDER, results | {"NCCL_GRAPH_REGISTER": os.environ.get("NCCL_GRAPH_REGISTER")})
dist.destroy_process_group()
