"""Draws a data set of images, each with some shapes to count.

Usage: python examples/draw_shapes.py FOLDER [--rows N] [--shuffled]
       rollout train recipe=smolvlm_shapes data.train=FOLDER/train.jsonl data.val=FOLDER/val.jsonl
"""

import argparse
import json
import random
from pathlib import Path

from PIL import Image, ImageDraw

SIDE, CELL, MOST_SHAPES = 256, 64, 4
COLORS = ["red", "green", "blue", "orange", "purple", "black"]
QUESTION = "<image>How many shapes are there?\nGive a very brief answer."


def draw(count: int, rng: random.Random) -> Image.Image:
    image = Image.new("RGB", (SIDE, SIDE), "white")
    pen = ImageDraw.Draw(image)
    cells = [(left, top) for left in range(0, SIDE, CELL) for top in range(0, SIDE, CELL)]
    for left, top in rng.sample(cells, count):
        size = rng.randint(24, 48)
        left, top = left + rng.randint(4, CELL - size - 4), top + rng.randint(4, CELL - size - 4)
        rng.choice([pen.ellipse, pen.rectangle])((left, top, left + size, top + size), rng.choice(COLORS))
    return image


def write_rows(folder: Path, split: str, rows: int, shuffled: bool = False) -> None:
    rng = random.Random(split)
    counts = [1 + row % MOST_SHAPES for row in range(rows)]
    paths = [f"{split}/{row}.png" for row in range(rows)]
    (folder / split).mkdir(parents=True, exist_ok=True)
    for count, path in zip(counts, paths, strict=True):
        draw(count, rng).save(folder / path)
    if shuffled:
        rng.shuffle(paths)
    with (folder / f"{split}.jsonl").open("w") as file:
        for count, path in zip(counts, paths, strict=True):
            print(json.dumps({"prompt": QUESTION, "images": [path], "answer": count}), file=file)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--rows", type=int, default=600)
    parser.add_argument("--shuffled", action="store_true", help="a control: training rows swap their images")
    options = parser.parse_args()
    write_rows(options.folder, "train", options.rows, options.shuffled)
    write_rows(options.folder, "val", 80)
