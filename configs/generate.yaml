defaults:
  - shared/model_and_engine
  - _self_

seed: null  # null: different samples on each run
