# @package _global_
# The same with Qwen3's long reasoning, held near the starting model.
defaults:
  - qwen3_1.7b_gsm8k
  - _self_

data:
  chat_template_options:
    enable_thinking: true

sampling:
  max_tokens: 4096

algorithm:
  kl_coef: 0.001
  updates_per_step: 2
