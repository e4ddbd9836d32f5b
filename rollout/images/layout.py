"""Where images lie: among the tokens of one sequence, and in a row that packs parts of several."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np

from rollout.images.stored import StoredImage

AXES = 3  # of a position: time, height and width


@dataclass(frozen=True, eq=False)
class ImageLayout:
    images: tuple[StoredImage, ...]
    places: list[np.ndarray]
    """Of each one's placeholder tokens."""
    grids: list[tuple[int, int]] | None = None
    """Each one's rows and columns of tokens, if the model's rotation has three axes."""
    see_both_ways: bool = False
    """Whether the tokens of an image attend to its later ones too."""

    def content_keys(self, token_ids: np.ndarray) -> np.ndarray:
        """The ids, with a negative number from its image's digest in place of each placeholder.

        Every cache and the trainer's packer go by these, so equal text with other pixels shares nothing.
        """
        keys = token_ids.astype(np.int64)
        for image, places in zip(self.images, self.places, strict=True):
            bits = np.frombuffer(hashlib.shake_256(image.digest.encode()).digest(8 * len(places)), "<i8")
            present = places < len(keys)
            keys[places[present]] = bits[present] | np.iinfo(np.int64).min
        return keys

    @property
    def shift(self) -> int:
        """Of the rotary position of a token after the images, from its place."""
        return sum(max(grid) - grid[0] * grid[1] for grid in self.grids or ())

    def positions(self, start: int, end: int) -> np.ndarray:
        """[AXES, tokens]. Text has one position on all, and goes on after an image's longer side."""
        positions = np.tile(np.arange(start, end) + self.shift, (AXES, 1))
        known = self._positions_up_to_last_image[:, start:end]
        positions[:, : known.shape[1]] = known
        return positions

    @cached_property
    def spans(self) -> list[range]:
        """The runs of tokens that see one another, and so must go through the model together."""
        if not self.see_both_ways:
            return []
        places = np.concatenate(self.places)
        return [
            range(run[0], run[-1] + 1) for run in np.split(places, np.flatnonzero(np.diff(places) > 1) + 1)
        ]

    @cached_property
    def _positions_up_to_last_image(self) -> np.ndarray:
        positions = np.tile(np.arange(self.places[-1][-1] + 1), (AXES, 1))
        for places, (rows, columns) in zip(self.places, self.grids or (), strict=False):
            positions[:, places] = positions[0, places[0]] + np.indices((1, rows, columns)).reshape(AXES, -1)
            positions[:, places[-1] + 1 :] += max(rows, columns) - len(places)
        return positions


class Span(NamedTuple):
    """Tokens of a row that see one another."""

    part: int
    rows: slice
    positions: range


@dataclass(frozen=True, eq=False)
class ImageRow:
    counts: dict[StoredImage, int]
    """Each distinct image that the row has some of, with the number of all its tokens."""
    places: np.ndarray
    """Of the placeholders in the row."""
    sources: np.ndarray
    """For each of those, its place among the tokens of `counts`, end to end."""
    positions: np.ndarray | None
    """[AXES, all the row's tokens], if the model's rotation has three axes."""
    spans: list[Span]

    @classmethod
    def of(cls, parts: Sequence[tuple[ImageLayout | None, range]]) -> Self | None:
        """Each part is a sequence's layout, and its tokens that the row holds. None if all are plain text."""
        layouts = [layout for layout, _ in parts if layout]
        if not layouts:
            return None
        counts: dict[StoredImage, int] = {}
        firsts: dict[StoredImage, int] = {}
        places, sources, spans, length = [np.empty(0, np.int64)], [np.empty(0, np.int64)], [], 0
        for number, (layout, part) in enumerate(parts):
            offset, length = length - part.start, length + len(part)
            for image, own in zip(layout.images, layout.places, strict=True) if layout else ():
                if len(held := np.flatnonzero((own >= part.start) & (own < part.stop))):
                    sources.append(held + firsts.setdefault(image, sum(counts.values())))
                    places.append(own[held] + offset)
                    counts[image] = len(own)
            for span in layout.spans if layout else ():
                if seen := range(max(span.start, part.start), min(span.stop, part.stop)):
                    spans.append(Span(number, slice(seen.start + offset, seen.stop + offset), seen))
        positions = None
        if layouts[0].grids is not None:
            positions = np.concatenate([_positions_of(*each) for each in parts], axis=1)
        return cls(counts, np.concatenate(places), np.concatenate(sources), positions, spans)


def _positions_of(layout: ImageLayout | None, part: range) -> np.ndarray:
    if layout:
        return layout.positions(part.start, part.stop)
    return np.tile(np.arange(part.start, part.stop), (AXES, 1))
