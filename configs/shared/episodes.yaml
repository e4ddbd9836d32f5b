# @package _global_
episodes:
  tools: []  # calculator, FILE.py:FUNCTION, or one FILE.py:CLASS whose methods are tools
  environment: null  # FILE.py:CLASS, or openenv
  options: {}  # keyword arguments for the class of the environment or the tools
  max_turns: 8  # of the model; sampling.max_tokens covers them all, with the observations
  timeout_s: 60  # for one call of a tool, or of a method such as step
  max_observation_characters: 8000
  max_open: 512  # instances of the class at a time, and calls of tools that are functions; others wait

partial:
  extra_prompts: 0  # started beyond prompts_per_step; above 0, unfinished groups go on in later steps
  max_staleness: 3  # how many updates old a trained token may be
