defaults: [grpo, _self_]

name: gspo
ratio: sample
average: samples
clip_low: 3.0e-4
clip_high: 4.0e-4
updates_per_step: 2
