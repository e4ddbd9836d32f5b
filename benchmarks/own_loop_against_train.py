"""Times GRPO steps of a hand-written loop over `Policy` and of `rollout train`, in turns on the same workers.

Usage: python benchmarks/own_loop_against_train.py model.path=MODEL data.train=FILE [other settings of train]
Both get the same prompts, and a reward that costs next to nothing. The first step of each warms up.
"""

import sys
import tempfile
import time
from statistics import fmean, median, stdev

from rollout import Policy, SamplingParams, TokenSequence

TIMED_STEPS = 5


def reward(completions: list[str], **_: object) -> list[float]:
    return [len(str(text)) % 2 for text in completions]


def own_step(policy: Policy, prompts: list[list[int]], params: SamplingParams) -> None:
    sequences = []
    for group in policy.generate(prompts, params):
        rewards = reward([sample.text for sample in group.samples])
        mean, spread = fmean(rewards), stdev(rewards) + 1e-6
        sequences += [
            TokenSequence.from_sample(group.prompt_ids, sample, advantages=(own - mean) / spread)
            for sample, own in zip(group.samples, rewards, strict=True)
        ]
    policy.forward_backward(sequences, loss="clipped")
    policy.optim_step()
    policy.engines()  # or the other side's step would pay for this one's sync


def main() -> None:
    from rollout.cli.settings import load_config
    from rollout.config import TrainConfig
    from rollout.controller.controller import Controller
    from rollout.controller.job import start_job
    from rollout.controller.launch import prepare, start_policy
    from rollout.controller.reinforcement import Reinforcement
    from rollout.controller.run_folder import RunFolder
    from rollout.tracking.progress import ProgressDisplay
    from rollout.tracking.tracker import Tracker

    with tempfile.TemporaryDirectory() as output_dir:
        settings = [
            f"output_dir={output_dir}",
            f"reward={__file__}:reward",
            "steps=1000",
            "validation.every=0",
        ]
        config, task = prepare(load_config("train", TrainConfig, [*settings, *sys.argv[1:]]))
        folder = RunFolder(config, task)
        with start_job(config, task) as job, start_policy(job) as policy:
            tracker = Tracker(folder.logs, ProgressDisplay(config.steps, quiet=True))
            method = Reinforcement(job, policy, tracker)
            controller, own, ours = Controller(config, policy, method, folder, tracker), [], []
            policy.engines()
            for _ in range(TIMED_STEPS + 1):
                problems = task.problems_after(method.prompts_used, config.prompts_per_step, config.seed)
                started = time.perf_counter()
                own_step(
                    policy, [problem.prompt_ids.tolist() for problem in problems], config.sampling.params()
                )
                between = time.perf_counter()
                controller.take_step()
                own.append(between - started)
                ours.append(time.perf_counter() - between)
    for name, seconds in (("own loop", own[1:]), ("rollout train", ours[1:])):
        print(f"{name}: median {median(seconds):.3f} s of", *(f"{each:.3f}" for each in seconds))


if __name__ == "__main__":
    main()
