defaults: [grpo, _self_]

name: dppo
advantage: centred
loss: dppo
updates_per_step: 2
importance_cap: null  # its ratio is already against the rollout's probabilities
