# @package _global_
# Word problems with a calculator, for one or more 80 GB GPUs. Give data.train, such as GSM8K's.
defaults:
  - qwen3_1.7b_gsm8k
  - _self_

data:
  system_prompt: "Solve the problem. Use the calculator for arithmetic. End with #### and the final number."

episodes:
  tools: [calculator]
