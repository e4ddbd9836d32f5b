name: grpo
clip_low: 0.2  # the probability ratio is clipped to [1 - clip_low, 1 + clip_high]
clip_high: 0.2
updates_per_step: 1  # optimizer steps per rollout; the clip acts from the second on
kl_coef: 0.0  # above 0, a frozen copy of the starting model is the reference
importance_cap: 2.0  # truncates the trainer-to-rollout probability ratio; null turns correction off
