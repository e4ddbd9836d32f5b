defaults:
  - shared/model_and_engine
  - shared/rows
  - shared/rewards
  - shared/episodes
  - algorithm: grpo
  - _self_
  - recipe: null

steps: 10
prompts_per_step: 8
seed: 0
workers: 1  # each is an engine and a trainer that share a GPU
tensor_parallel: 1  # how many workers' engines share one copy of the model
sleep_level: 2  # 1 also keeps a copy of the engine's weights on the host
output_dir: outputs/${now:%Y-%m-%d_%H-%M-%S}  # name an earlier run's to resume it
allow_changes: false  # resume although settings that affect what is learnt differ, and log each change

data:
  train: arithmetic  # the built-in task; a file, a glob or hf://datasets/OWNER/NAME/FILES; a list, or {NAME: PATH}
  val: null  # likewise; null holds rows out of each set of data.train
  val_size: 128  # the most rows of each set to validate on; null takes all

sampling:
  n: 8
  max_tokens: null  # null: 16 for the built-in task, 256 for a file

trainer:
  class_path: rollout.training.trainer.NativeTrainer
  learning_rate: null  # null: 2e-5, or 1e-5 for the built-in task
  warmup_steps: 0  # the rate rises from 0 over this many steps
  # After the warm-up: constant, or linear or cosine, which fall over the rest of `steps`.
  lr_schedule: null  # null: constant, or linear for the built-in task at its own rate
  min_lr_ratio: 0.0  # the share of the rate that they fall to
  betas: [0.9, 0.999]  # AdamW's
  eps: 1.0e-8
  weight_decay: 0.0
  max_grad_norm: 1.0
  routing_replay: false  # a mixture of experts is trained with the experts that the engine chose for each token
  # The next three are chosen from the GPU's memory where they are null.
  micro_batch_tokens: null  # per worker, each sample counted with its prompt; a longer sample goes alone
  gradient_checkpointing: null  # true recomputes every layer, and false none
  offload: null  # true leaves the GPU while the engine is awake, and false stays
  memory_gib: null  # what an update plans to allocate at most; null: 90% of what is free

teacher:
  path: null  # a model with the same tokenizer, for algorithm=distillation or algorithm.teacher_coef
  load_format: safetensors  # or dummy

lora:
  rank: 0  # 0 trains every weight
  alpha: null  # null: twice the rank
  targets: []  # such as [q_proj, v_proj]; empty: every linear layer of the blocks

sync:
  bucket_mib: 256  # each trainer holds two
  transport: auto  # CUDA IPC where it works, else shared memory; or shared_memory

validation:
  every: 5  # steps; the first and last are always validated, and 0 means only those
  n: 1  # samples of each prompt; pass@K is reported for the powers of two up to n, and for n
  temperature: null  # null: greedy for one sample, and sampling.temperature for more
  top_p: null  # null: sampling.top_p
  max_tokens: null  # null: sampling.max_tokens
  pass_rewards: []  # those that decide whether a sample passes; empty: see docs/evaluation.md
  pass_threshold: 1.0  # what each of them must reach, before its weight

checkpoint:
  every: 50  # steps; the last is always saved, and 0 means only that one
  keep: null  # how many of the newest to keep; null keeps all
  weights_every: 0  # steps between extra ones that hold only the model, and are all kept; 0 writes none
  best: null  # a metric, such as val/reward/mean; the model that did best by it is kept in checkpoints/best
  best_is: highest  # or lowest

guard:
  logprob_gap: null  # the largest mean gap to train on; null: 0.01 in float32, 0.15 in half precision, 0.3 with FP8

recovery:
  restarts_per_step: 3  # of engines that died or stalled
  engine_timeout_s: 300  # for one batch, wake or bucket
  start_timeout_s: 3600  # for an engine's start, which may compile kernels
  trainer_timeout_s: 14400  # for one step, save or load
  stop_grace_s: 10  # after a signal, a step that is being trained has this long to finish, and is then undone

samples:
  prompts: null  # how many prompts' samples to save at each step; null saves all

wandb:
  project: null  # set it to log to W&B
  entity: null
  name: null  # null: the last part of output_dir
  mode: null  # online or offline; null: WANDB_MODE, or else online

ray:
  address: null  # null: RAY_ADDRESS if set (`ray job submit` sets it), else a private Ray
  cpus_per_worker: null  # null: an equal share of a node, at most 8
  placement_timeout_s: 120
