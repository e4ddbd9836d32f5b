"""What the classifier and the judge share. The driver makes their inputs, and reads their outputs."""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Sequence
from typing import Generic, TypeVar

from rollout.data.examples import Example
from rollout.episodes.episode import Verdict
from rollout.errors import RolloutError
from rollout.rewards.exchanges import Exchange, exchange_of
from rollout.rewards.reward_models import RewardModels
from rollout.rewards.signatures import Case

Input = TypeVar("Input", bound=Hashable)


class ModelReward(ABC, Generic[Input]):
    name: str
    note: str
    """How it scores, for the start of a job."""

    @abstractmethod
    def encode(self, exchange: Exchange) -> Input:
        """Raises `RolloutError` with the reason why the model cannot read it."""

    @abstractmethod
    def run(self, models: RewardModels, inputs: list[Input]) -> list[Verdict]: ...

    def size_of(self, exchange: Exchange) -> int:
        """In characters."""
        return len(exchange.prompt)

    def require_readable(self, examples: Sequence[Example]) -> None:
        """Tokenizes only the longest row of each sequence of roles, with an empty reply."""
        longest: dict[tuple[str, ...], tuple[int, Exchange]] = {}
        try:
            for exchange in map(exchange_of, examples):
                roles, size = tuple(message["role"] for message in exchange.earlier), self.size_of(exchange)
                if roles not in longest or size > longest[roles][0]:
                    longest[roles] = size, exchange
            for _, exchange in longest.values():
                self.encode(exchange)
        except RolloutError as error:
            raise RolloutError(
                f"{exchange.example.origin}: the {self.name} could score no reply, as {error}."
            ) from None

    def inputs(self, case: Case) -> list[Input | Verdict]:
        """A sample that the model cannot read has its verdict at once."""
        inputs: list[Input | Verdict] = []
        for sample, reply in zip(case.samples, case.whole_replies(), strict=True):
            try:
                inputs.append(self.encode(exchange_of(case.example, sample, reply, case.reply_format)))
            except RolloutError as error:
                inputs.append(Verdict(failure=f"could not read the sample, as {error}"))
        return inputs

    def verdicts(self, models: RewardModels, groups: list[list[Input | Verdict]]) -> list[list[Verdict]]:
        """Equal inputs are run once: rounding would tell them apart, and an advantage would magnify that."""
        distinct = list({item: None for group in groups for item in group if not isinstance(item, Verdict)})
        found = dict(zip(distinct, self.run(models, distinct), strict=True)) if distinct else {}
        return [[item if isinstance(item, Verdict) else found[item] for item in group] for group in groups]
