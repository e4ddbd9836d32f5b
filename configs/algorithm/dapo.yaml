defaults: [grpo, _self_]

name: dapo
clip_high: 0.28
updates_per_step: 2
dynamic_sampling: true
