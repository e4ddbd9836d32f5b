"""Rows with images as people store them, and images as cameras and programs save them."""

import base64
import io
import json
import pickle
import random
import struct
import zlib

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
from PIL import ExifTags, Image, ImageOps
from transformers.image_transforms import convert_to_rgb

from rollout import RolloutError
from rollout.cli.main import main
from rollout.cli.settings import load_config
from rollout.config import TrainConfig
from rollout.controller.launch import prepare
from rollout.data.examples import RowReader
from rollout.images.stored import StoredImage
from rollout.models.vision.processor import ImageProcessor
from tests.training.test_named_sets import write_rows
from tests.vision.families import IMAGE, TALL, WIDE, Reference, chat, data_url, file_of, picture

SHOWN = [{"role": "user", "content": "⟨image⟩Which?", "images": [StoredImage.of(WIDE)]}]
TAGGED = [{"role": "user", "content": "<image>Which?"}]
IN_DATASETS = {"bytes": file_of(WIDE), "path": "gone.png"}


def read(path):
    return list(RowReader().read(str(path)))


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "pictures").mkdir()
    WIDE.save(tmp_path / "pictures/wide é.png")
    TALL.save(tmp_path / "tall.png")
    return tmp_path


@pytest.mark.parametrize(
    "row",
    [
        pytest.param({"prompt": TAGGED, "images": [IN_DATASETS]}, id="veRL"),
        pytest.param({"prompt": TAGGED, "images": [file_of(WIDE)]}, id="bare bytes"),
        pytest.param({"prompt": [{"role": "user", "content": "Which?"}], "image": IN_DATASETS}, id="TRL"),
        pytest.param({"prompt": chat(None, "Which?"), "images": [IN_DATASETS]}, id="TRL's parts"),
        pytest.param(
            {"messages": TAGGED, "images": [{"bytes": None, "path": "pictures/wide é.png"}]}, id="swift"
        ),
        pytest.param({"problem": "<image>Which?", "images": [IN_DATASETS]}, id="geometry3k"),
    ],
)
def test_parquet_rows(folder, row):
    pyarrow.parquet.write_table(
        pyarrow.Table.from_pylist([row | {"answer": "7"}] * 70), folder / "rows.parquet"
    )
    examples = read(folder / "rows.parquet")
    assert [each.prompt for each in examples] == [SHOWN] * 70
    assert examples[-1].images[0].open().tobytes() == WIDE.tobytes()


@pytest.mark.parametrize(
    "row",
    [
        {"messages": TAGGED, "images": ["pictures/wide é.png"]},
        {"messages": TAGGED, "images": "pictures/wide é.png"},
        {"messages": TAGGED, "images": [data_url(WIDE)]},
        {"messages": TAGGED, "images": [base64.b64encode(file_of(WIDE)).decode()]},
        {"question": "Which?", "Image": "pictures/wide é.png"},
        {"messages": [{"role": "user", "content": [{"image": "pictures/wide é.png"}, {"text": "Which?"}]}]},
        {
            "messages": [
                {
                    "role": "user",
                    "content": [
                        {"type": "image_url", "image_url": {"url": data_url(WIDE)}},
                        {"type": "text", "text": "Which?"},
                    ],
                }
            ]
        },
    ],
)
def test_json_rows(folder, row):
    assert read(write_rows(folder / "rows.jsonl", [row]))[0].prompt == SHOWN


def test_a_table_of_paths_and_rows_without_an_image(folder):
    (folder / "rows.csv").write_text("question,image,answer\nWhich?,pictures/wide é.png,7\nPlain?,,8\n")
    assert [each.prompt for each in read(folder / "rows.csv")] == [SHOWN, "Plain?"]


def turned():
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    return file_of(WIDE, "JPEG", exif=exif)


def transparent(mode):
    image = WIDE.convert(mode)
    image.putalpha(picture(56, 24, 9).convert("L"))
    return file_of(image)


@pytest.mark.parametrize(
    "content",
    [
        pytest.param(turned(), id="turned"),
        pytest.param(transparent("RGB"), id="RGBA"),
        pytest.param(transparent("L"), id="grey with alpha"),
        pytest.param(
            file_of(WIDE.convert("P"), transparency=int(np.array(WIDE.convert("P"))[0, 0])), id="palette"
        ),
        pytest.param(file_of(WIDE.convert("L")), id="grey"),
        pytest.param(file_of(WIDE.convert("1")), id="one bit"),
        pytest.param(file_of(WIDE.convert("CMYK"), "JPEG"), id="CMYK"),
        pytest.param(file_of(WIDE, "WEBP"), id="WebP"),
        pytest.param(file_of(WIDE, "GIF", save_all=True, append_images=[picture(56, 24, 4)]), id="animation"),
    ],
)
def test_pixels_are_those_that_transformers_processors_take(content, tmp_path):
    (tmp_path / "photo").write_bytes(content)
    upright = ImageOps.exif_transpose(Image.open(tmp_path / "photo"))
    expected = Image.fromarray(convert_to_rgb(upright, return_numpy=True))
    for given in (content, tmp_path / "photo", Image.open(io.BytesIO(content))):
        found = pickle.loads(pickle.dumps(StoredImage.of(given)))
        assert (found.size, found.open().tobytes()) == (expected.size, expected.tobytes())
        assert found == StoredImage.of(expected)


def header_of_a_png(side):
    def chunk(content):
        return struct.pack(">I", len(content) - 4) + content + struct.pack(">I", zlib.crc32(content))

    return (
        b"\x89PNG\r\n\x1a\n"
        + chunk(b"IHDR" + struct.pack(">IIBBBBB", side, side, 8, 2, 0, 0, 0))
        + chunk(b"IDAT")
    )


@pytest.mark.parametrize(
    ("images", "cause"),
    [
        (["gone.png"], "Cannot read the image .*gone.png: No such file"),
        (["cut.jpg"], "cut.jpg: The image is damaged"),
        (["page.png"], "page.png: The image is none of PNG"),
        (["large.png"], "more than 67,108,864 pixels"),
        (["bomb.png"], "more than 67,108,864 pixels"),
        (["http://127.0.0.1:9/cat.png"], "never fetched"),
        (["data:image/png;base64,A"], "not valid base64"),
        (["tall.png", "tall.png"], "places for 1 images, and 2 are given"),
        ([], "has <image>, but 'images' holds none"),
        ([{"image": "tall.png", "max_pixels": 5}], "set model.image_options"),
    ],
)
def test_a_bad_image_is_named_with_its_row_before_a_model_loads(folder, seeing, images, cause):
    (folder / "cut.jpg").write_bytes(file_of(picture(400, 400), "JPEG")[:-2000])
    (folder / "page.png").write_text("<html>Not found</html>")
    (folder / "large.png").write_bytes(header_of_a_png(9000))
    (folder / "bomb.png").write_bytes(header_of_a_png(90_000))
    rows = [{"prompt": TAGGED, "images": each, "answer": "7"} for each in (["tall.png"], images)]
    settings = [
        f"model.path={seeing()}",
        f"data.train={write_rows(folder / 'rows.jsonl', rows)}",
        "device=cpu",
    ]
    with pytest.raises(RolloutError, match=f"rows.jsonl, line 2 .*{cause}"):
        prepare(load_config("train", TrainConfig, settings))


def test_a_file_that_changes_during_a_run_is_refused(folder):
    [example] = read(write_rows(folder / "rows.jsonl", [{"prompt": "?", "image": "tall.png"}]))
    WIDE.save(folder / "tall.png")
    with pytest.raises(RolloutError, match=r"tall\.png has changed"):
        example.images[0].open()


def test_rows_are_held_out_and_known_again_by_their_images(folder, seeing, tiny):
    def task(seeds, model=None):
        rows = [
            {"prompt": "Which?", "image": data_url(picture(20, 20, seed)), "answer": "7"} for seed in seeds
        ]
        settings = [
            f"model.path={model or seeing()}",
            f"data.train={write_rows(folder / 'rows.jsonl', rows)}",
        ]
        return prepare(load_config("train", TrainConfig, [*settings, "data.val_size=3", "device=cpu"]))[1]

    first = task([*range(12), *range(12)])
    trained, held_out = ({each.example.images for each in part} for part in (first.train, first.val))
    assert (len(trained), len(held_out), trained & held_out) == (9, 3, set())
    assert task(range(12)).fingerprint() == task(range(12)).fingerprint() != task(range(1, 13)).fingerprint()
    with pytest.raises(RolloutError, match=r"line .*type 'qwen3' cannot be given images"):
        task(range(12), tiny(tokenizer=True))


def test_rollout_data_shows_an_image_and_counts_its_tokens(folder, seeing, reference, capsys):
    rows = write_rows(folder / "rows.jsonl", [{"prompt": "Which?", "image": "pictures/wide é.png"}])
    expected = reference().prompt_ids(chat(WIDE, "Which?"))
    capsys.readouterr()
    assert main(["data", str(rows), f"model.path={seeing()}"]) == 0
    shown = json.loads(capsys.readouterr().out)
    assert shown["prompt"][0]["images"][0].startswith("<56x24 image ")
    assert (shown["tokens"], shown["text"].count("<|image_pad|>")) == (len(expected), expected.count(IMAGE))


@pytest.mark.parametrize("family", ["qwen3_vl", "idefics3"])
def test_the_tokens_worked_out_from_a_size_are_the_processors(seeing, family):
    rng, processor, reference = random.Random(0), ImageProcessor(seeing(family)), Reference(seeing(family))
    for _ in range(150):
        image = Image.new("RGB", (rng.randint(1, 130), rng.randint(1, 130)))
        found = processor.expansion(StoredImage.of(image)).token_ids.tolist()
        expected = reference.prompt_ids(chat(image))
        assert any(expected[start : start + len(found)] == found for start in range(6)), image.size
        assert expected.count(IMAGE) == found.count(IMAGE)
