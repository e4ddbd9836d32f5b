# @package _global_
# For one or more 80 GB GPUs. Give data.train, and optionally data.val and workers.
steps: 200
prompts_per_step: 64

model:
  path: Qwen/Qwen3-1.7B

data:
  train: null
  val_size: 512
  system_prompt: "Solve the problem step by step. End with #### and the final number."
  chat_template_options:
    enable_thinking: false

sampling:
  max_tokens: 1024

trainer:
  learning_rate: 1.0e-6

validation:
  every: 10

checkpoint:
  keep: 3  # each is 20 GB, with the optimizer
