"""Checks a call's sequences, and deals them out to the ranks."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

from rollout.errors import RolloutError
from rollout.training.sequences import TokenSequence, by_episode
from rollout.workers.balance import balance


def checked(sequences: Iterable[TokenSequence], vocab_size: int, context_length: int) -> list[TokenSequence]:
    """On a GPU, an id out of range would end the trainer's process."""
    if not isinstance(sequences, Iterable):
        raise RolloutError(f"Give a list of TokenSequences, not a {type(sequences).__name__}.")
    listed = list(sequences)
    for place, sequence in enumerate(listed):
        if not isinstance(sequence, TokenSequence):
            raise RolloutError(
                f"Sequence {place} is a {type(sequence).__name__}. Make a TokenSequence of it, as with "
                "TokenSequence.from_sample or from_messages."
            )
        name, ids = sequence.origin or f"Sequence {place}", sequence.token_ids
        if len(ids) and not 0 <= ids.min() <= ids.max() < vocab_size:
            raise RolloutError(
                f"{name} has token ids from {ids.min()} to {ids.max()}, and the model's are from 0 to "
                f"{vocab_size - 1}. Use its own tokenizer, and leave padding out."
            )
        if sequence.input_length > context_length:
            raise RolloutError(
                f"{name} has {len(ids)} tokens, and the model reads at most {context_length}. Shorten it."
            )
    return listed


def deal_out(sequences: Sequence[TokenSequence], ranks: int) -> list[list[int]]:
    """The places that each rank gets. An episode stays whole, and those of a prompt share a pass over it."""
    episodes = by_episode(sequences)
    by_prompt: defaultdict[bytes, list[list[int]]] = defaultdict(list)
    for episode in episodes:
        first = sequences[episode[0]]
        by_prompt[first.content_keys[: len(first.prompt_ids)].tobytes()].append(episode)
    most = -(-len(episodes) // ranks)  # or one large group would leave the other ranks idle
    groups = [
        [place for episode in group[start : start + most] for place in episode]
        for group in by_prompt.values()
        for start in range(0, len(group), most)
    ]
    costs = [sum(sequences[place].input_length for place in group) for group in groups]
    return [[place for index in part for place in groups[index]] for part in balance(costs, [0] * ranks)]
