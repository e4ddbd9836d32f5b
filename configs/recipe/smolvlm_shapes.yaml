# @package _global_
# Counting shapes, small enough for a CPU. examples/draw_shapes.py draws data.train and data.val.
steps: 16
prompts_per_step: 8

model:
  path: HuggingFaceTB/SmolVLM-256M-Instruct
  image_options:
    do_image_splitting: false  # one tile for an image, in place of 17

sampling:
  n: 16
  max_tokens: 3
  stop: ["."]

trainer:
  learning_rate: 5.0e-6

validation:
  every: 0
