defaults:
  - shared/model_and_engine
  - shared/rows
  - _self_

seed: null  # null: different samples on each run
workers: 1  # more than one run over Ray
tensor_parallel: 1  # how many workers share one copy of the model
output: null  # the JSONL file for data.path's samples; name an unfinished one to continue it

data:
  path: null  # a file, a folder, a glob or hf://datasets/OWNER/NAME/FILES, instead of prompts
