# The defaults are those of GRPO: see AlgorithmConfig in rollout/config/learning.py.
