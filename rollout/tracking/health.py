"""Names what is going wrong in a run. It reads only the stored metrics, so a resume and a report agree."""

import math
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import accumulate, pairwise
from statistics import median

from rollout.tracking.logs import Row, is_number

REWARD, DECIDING, PASSED, HELD_OUT_PASSED = "reward/mean", "reward/deciding", "pass@1", "val/pass@1"
CUT_OFF, ENTROPY, GAP = "response/truncated_fraction", "train/entropy", "mismatch/logprob_abs_mean"
PROMPTS, WITH_SIGNAL, SKIPPED = "sampling/prompts", "sampling/prompts_with_signal", "data/skipped_prompts"
SIGNAL_SHARE = "sampling/signal_share"
TEACHER_KL, CRITIC_LOSS = "train/teacher_kl", "critic/loss"
READ = (REWARD, DECIDING, PASSED, HELD_OUT_PASSED, CUT_OFF, ENTROPY, GAP, PROMPTS, SIGNAL_SHARE, SKIPPED)
ONE_REWARD = re.compile(r"reward/(.+)/mean")

SHORTEST_WINDOW, LONGEST_WINDOW = 5, 50  # steps; between the two it is a quarter of the run so far
FIRST_STEPS = slice(0, 3)  # few, as a run can go wrong within five
SOLVED_PASS_RATE = 0.75
MOST, FEW, ENOUGH = 0.5, 0.1, 0.2  # shares of samples or of groups
COLLAPSED_ENTROPY = 0.2  # of that in the first steps
GAP_GROWTH, HARMLESS_GAP = 3, 0.002  # float32 gives about 1e-5
LEAST_CHANGE = 0.1  # of a reward, relative to its size


@dataclass
class RunWarning:
    title: str
    figures: str
    """As they were when it was noticed."""
    advice: str
    began: int
    noticed: int
    last_seen: int
    has_ended: bool = False

    def __str__(self) -> str:
        return f"{self.title}, since step {self.began}. {self.figures} {self.advice}"


@dataclass(frozen=True)
class Symptom:
    """What a check sees in the recent steps: `metric` is on the wrong side of `level`."""

    figures: str
    advice: str
    metric: str
    level: float
    is_above: bool
    after: int = 0
    """It began at this place in the history, or later."""
    may_pass: bool = False
    """The run is still learning, so it is too early to warn."""


class History:
    """A column for each metric that the checks read, with a place for each step that trained on samples."""

    def __init__(self) -> None:
        self.steps: list[int] = []
        self.columns: dict[str, list[float]] = {key: [] for key in (*READ, TEACHER_KL, CRITIC_LOSS)}
        self.has_ever_passed = False
        self.best = FIRST_STEPS
        """The earlier steps in which the deciding reward was highest."""
        self._seen_keys: set[str] = set()
        self._held_out: dict[str, float] = {}

    def add(self, row: Row) -> None:
        if HELD_OUT_PASSED in row:  # it stands until the next validation
            self._held_out = {HELD_OUT_PASSED: row[HELD_OUT_PASSED]}
        if PROMPTS not in row:
            return
        for key in filter(ONE_REWARD.fullmatch, sorted(row.keys() - self._seen_keys)):
            self.columns[key] = [math.nan] * len(self.steps)
        self._seen_keys.update(row)
        row = with_signal_share(row) | self._held_out
        for key, column in self.columns.items():
            column.append(row[key] if is_number(row.get(key)) else math.nan)
        self.steps.append(int(row["step"]))
        self.has_ever_passed |= self.columns[PASSED][-1] > 0 or self.columns[HELD_OUT_PASSED][-1] > 0

    @property
    def window(self) -> int:
        return min(max(len(self.steps) // 4, SHORTEST_WINDOW), LONGEST_WINDOW)

    @property
    def recent(self) -> slice:
        return slice(len(self.steps) - self.window, len(self.steps))

    @property
    def previous(self) -> slice:
        """Empty until there are two whole windows."""
        start = self.recent.start - self.window
        return slice(start, self.recent.start) if start >= 0 else slice(0, 0)

    def values(self, key: str, places: slice) -> list[float]:
        return [value for value in self.columns[key][places] if not math.isnan(value)]

    def mean(self, key: str, places: slice) -> float:
        """NaN if there is no value, so that every comparison with it is false."""
        return _mean(self.values(key, places))

    def median(self, key: str, places: slice) -> float:
        values = self.values(key, places)
        return median(values) if values else math.nan

    def has(self, key: str) -> bool:
        return bool(self.values(key, self.recent))

    def share_margin(self, share: float) -> float:
        """Three standard errors of a share in the recent steps. Each group counts as a single draw."""
        return 3 * math.sqrt(share * (1 - share) / max(sum(self.values(PROMPTS, self.recent)), 1))

    def has_risen(self, key: str, since: slice, errors: float = 3) -> bool:
        """Only the recent steps measure the noise, as the earlier ones may hold the rise itself."""
        now = self.values(key, self.recent)
        return _is_clearly_above(now, self.values(key, since), _variance(now), errors)

    @property
    def goal(self) -> str:
        return DECIDING if self.has(DECIDING) else REWARD

    @property
    def is_improving(self) -> bool:
        return self.has_risen(self.goal, self.previous, errors=2)

    @property
    def is_solved(self) -> bool:
        """Where passing is not defined or is out of the reward's reach, a reward that has risen must do."""
        if not self.has_ever_passed:
            return self.has_risen(self.goal, FIRST_STEPS)
        if self.has(PASSED) and not self.skips_solved_prompts:
            return self.mean(PASSED, self.recent) >= SOLVED_PASS_RATE
        return self.columns[HELD_OUT_PASSED][-1] >= SOLVED_PASS_RATE  # all that earlier releases logged

    @property
    def skips_solved_prompts(self) -> bool:
        """Then the training prompts get harder as the model gets better."""
        return any(self.values(SKIPPED, self.recent))

    def start_of(self, symptom: Symptom) -> int:
        """The step from which the metric has been furthest past its level, summed over the steps since."""
        sign, column = 1 if symptom.is_above else -1, self.columns[symptom.metric]
        places = [place for place in range(symptom.after, len(column)) if not math.isnan(column[place])][::-1]
        sums = accumulate(sign * (column[place] - symptom.level) for place in places)
        return self.steps[max(zip(sums, places, strict=True))[1]]


def most_cut_off(run: History) -> Symptom | None:
    before, now = run.mean(CUT_OFF, FIRST_STEPS), run.mean(CUT_OFF, run.recent)
    if not now > MOST + run.share_margin(MOST) or run.has(TEACHER_KL):  # a teacher scores any prefix
        return None
    # Many good runs start so, and learn to be brief.
    is_mending = run.is_improving or not now >= run.mean(CUT_OFF, run.previous)
    return Symptom(
        f"{now:.0%} of them reached the token limit in {_span(run, run.recent)}.",
        "Read some. If they are on their way to an answer, raise sampling.max_tokens. If they ramble, "
        "look for a reward that pays for length, or set algorithm.overlong_buffer.",
        CUT_OFF,
        MOST,
        is_above=True,
        may_pass=is_mending and before > MOST,
    )


def rewards_diverge(run: History) -> Symptom | None:
    best, now = run.values(DECIDING, run.best), run.values(DECIDING, run.recent)
    if not (best and now and run.best.stop <= run.recent.start):
        return None
    # The best steps were picked for being high, so the fall must be large, and its noise be taken from many.
    noise = _step_variance(run.values(DECIDING, slice(-2 * LONGEST_WINDOW, None)))
    none_pass = run.mean(PASSED, run.recent) == 0 and run.share_margin(ENOUGH) < ENOUGH
    if not (_is_clearly_above(best, now, noise, errors=6) or (none_pass and max(now) <= min(best))):
        return None
    held_out = run.columns[HELD_OUT_PASSED]
    if run.skips_solved_prompts and not held_out[-1] < held_out[run.best.stop - 1]:
        return None
    rewards = filter(ONE_REWARD.fullmatch, run.columns)
    rising = next((key for key in rewards if run.has_risen(key, run.best)), None)
    if rising is None:
        return None
    has_fallen = _mean(now) < _mean(best)  # or it has been at its lowest all along
    metric = DECIDING if has_fallen else rising
    return Symptom(
        f"From {_span(run, run.best)} to {_span(run, run.recent)}, {rising} went from "
        f"{run.mean(rising, run.best):.3g} to {run.mean(rising, run.recent):.3g}, and the reward for a right "
        f"answer from {_mean(best):.3g} to {_mean(now):.3g}.",
        "Read the samples with the highest advantage. If they game the rising reward, mend it, "
        "or lower its share of reward_weights.",
        metric,
        (run.mean(metric, run.best) + run.mean(metric, run.recent)) / 2,
        is_above=not has_fallen,
        after=run.best.start,
    )


def entropy_collapses(run: History) -> Symptom | None:
    before, now = run.mean(ENTROPY, FIRST_STEPS), run.median(ENTROPY, run.recent)
    is_comparable = run.previous.stop > 0 and run.has(REWARD) and not run.has(TEACHER_KL)
    if not (is_comparable and now < COLLAPSED_ENTROPY * before) or run.is_solved:
        return None
    return Symptom(
        f"It went from {before:.3g} nats a token in {_span(run, FIRST_STEPS)} to {now:.3g} in "
        f"{_span(run, run.recent)}, and the task is not solved.",
        "See whether a prompt's samples still differ. Go back to an earlier checkpoint with a lower "
        "trainer.learning_rate, or with algorithm.entropy_coef or algorithm.kl_coef.",
        ENTROPY,
        before / 2,
        is_above=False,
        may_pass=run.is_improving,
    )


def little_signal(run: History) -> Symptom | None:
    now = run.mean(SIGNAL_SHARE, run.recent)
    learns_from_ties = run.has(CRITIC_LOSS) or run.has(TEACHER_KL)
    if not now < min(FEW, ENOUGH - run.share_margin(ENOUGH)) or learns_from_ties or run.is_solved:
        return None
    return Symptom(
        f"In {_span(run, run.recent)}, {now:.0%} of the prompts got rewards that differ, and the others "
        "teach nothing.",
        "Read some samples, and check that a right one is paid. If none is right, use easier prompts, "
        "or a larger sampling.n or sampling.max_tokens.",
        SIGNAL_SHARE,
        ENOUGH,
        is_above=False,
    )


def gap_grows(run: History) -> Symptom | None:
    before, now = run.mean(GAP, FIRST_STEPS), run.median(GAP, run.recent)
    if not (run.previous.stop > 0 and now > GAP_GROWTH * before and now > HARMLESS_GAP):
        return None
    return Symptom(
        f"The rollout's and the trainer's log-probs differed by {before:.2g} a token in "
        f"{_span(run, FIRST_STEPS)}, and by {now:.2g} in {_span(run, run.recent)}.",
        "This often comes before a collapse. Look at train/grad_norm and at the longest samples. Lower "
        "trainer.learning_rate, turn engine.quantization off, or set exact=true.",
        GAP,
        max(2 * before, HARMLESS_GAP),
        is_above=True,
    )


CHECKS: dict[str, Callable[[History], Symptom | None]] = {
    "Most samples are cut off": most_cut_off,
    "One reward rises while the deciding one falls": rewards_diverge,
    "Entropy is collapsing": entropy_collapses,
    "Few groups have any signal": little_signal,
    "The log-prob gap is growing": gap_grows,
}


class Health:
    """Give it every step's metrics in order. A step costs the same however long the run is."""

    def __init__(self, rows: Iterable[Row] = ()) -> None:
        self.warnings: list[RunWarning] = []
        self._latest: dict[str, RunWarning] = {}
        self._history = History()
        for row in rows:
            self.add(row)

    def add(self, row: Row) -> None:
        run, count = self._history, len(self._history.steps)
        run.add(row)
        # Long windows overlap so much that five looks at each are enough.
        if len(run.steps) == count or len(run.steps) < run.window or len(run.steps) % (run.window // 5):
            return
        if run.mean(DECIDING, run.previous) > run.mean(DECIDING, run.best) or not run.values(
            DECIDING, run.best
        ):
            run.best = run.previous
        for title, check in CHECKS.items():
            self._note(title, check(run), run.steps[-1])

    def _note(self, title: str, symptom: Symptom | None, step: int) -> None:
        known = self._latest.get(title)
        # A figure that hovers at its level is one warning. Only one that returns much later is another.
        if known and step <= 2 * known.last_seen + LONGEST_WINDOW:
            known.has_ended = symptom is None
            known.last_seen = step if symptom else known.last_seen
        elif symptom and not symptom.may_pass:
            began = self._history.start_of(symptom)
            self._latest[title] = RunWarning(title, symptom.figures, symptom.advice, began, step, step)
            self.warnings.append(self._latest[title])


def with_signal_share(row: Row) -> Row:
    if is_number(row.get(WITH_SIGNAL)) and row.get(PROMPTS):
        return row | {SIGNAL_SHARE: row[WITH_SIGNAL] / row[PROMPTS]}
    return row


def _is_clearly_above(high: list[float], low: list[float], variance: float, errors: float) -> bool:
    """By so many standard errors, and by enough to matter."""
    if min(len(high), len(low)) < 3:
        return False
    noise = errors * math.sqrt(variance / len(high) + variance / len(low))
    return _mean(high) - _mean(low) > max(noise, LEAST_CHANGE * max(abs(_mean(high)), abs(_mean(low))))


def _mean(values: list[float]) -> float:
    return sum(values) / len(values) if values else math.nan


def _variance(values: list[float]) -> float:
    mean = _mean(values)
    return sum((value - mean) * (value - mean) for value in values) / max(len(values) - 1, 1)


def _step_variance(values: list[float]) -> float:
    """From the differences of neighbours, which a trend hardly changes."""
    return _mean([(second - first) * (second - first) for first, second in pairwise(values)]) / 2


def _span(run: History, places: slice) -> str:
    return f"steps {run.steps[places.start]}-{run.steps[places.stop - 1]}"
