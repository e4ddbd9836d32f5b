# The keys, with their defaults and meanings, start from TrainConfig in rollout/config/training.py.
defaults:
  - algorithm: grpo
  - _self_
  - recipe: null
