name: grpo
advantage: standardised  # within a prompt's samples; centred skips the division; gae needs a critic
ratio: token  # or sample: the geometric mean of its tokens' ratios
average: tokens  # of the loss; samples: each weighs the same; max_tokens: as if each were that long
clip_low: 0.2  # the probability ratio is clipped to [1 - clip_low, 1 + clip_high]
clip_high: 0.2
updates_per_step: 1  # parts of a rollout, each with an optimizer step; the clip acts from the second on
epochs_per_step: 1  # passes over those parts
kl_coef: 0.0  # above 0, the starting model is the reference
importance_cap: 2.0  # truncates the trainer-to-rollout probability ratio; null turns correction off
dynamic_sampling: false  # replace prompts whose samples all got the same reward
max_sampling_rounds: 4  # of prompts_per_step each, with dynamic sampling

# With a critic only.
gamma: 1.0
gae_lambda: 1.0
value_clip: null  # how far a value may move from its old one; null is no clip
critic_learning_rate: null  # null: 5 times trainer.learning_rate
