defaults: [grpo, _self_]

name: ppo
advantage: gae
updates_per_step: 2
value_clip: 0.2
