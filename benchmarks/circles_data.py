"""Draws the pictures of the experiment `circles`: `python -m benchmarks.circles_data`.

Every row asks the same question, and each answer is equally frequent. So only the picture says what is right.
"""

import io
import json
import random
from typing import Any

from PIL import Image, ImageDraw

from conf.load import CONF_DIR
from stages.images.files import as_data_url

QUESTION = "How many red circles are there? Answer with a number."
COUNTS, BLUE_COUNTS = (1, 2, 3, 4, 5), (0, 1, 2, 3)
CELL, RADIUS, JITTER = 64, 20, 8  # pixels. A circle lies in one cell of a grid of three by three
WHITE_RED_BLUE = [255, 255, 255, 255, 0, 0, 0, 0, 255]


def picture(red: int, blue: int, draw: random.Random) -> bytes:
    image, file = Image.new("P", (3 * CELL, 3 * CELL)), io.BytesIO()
    image.putpalette(WHITE_RED_BLUE)
    for cell, colour in zip(draw.sample(range(9), red + blue), [1] * red + [2] * blue, strict=True):
        centre = [CELL * place + CELL // 2 + draw.randint(-JITTER, JITTER) for place in divmod(cell, 3)]
        ImageDraw.Draw(image).circle(centre, RADIUS, fill=colour)
    image.save(file, "PNG", optimize=True)
    return file.getvalue()


def rows(count: int, draw: random.Random) -> list[dict[str, Any]]:
    reds = [COUNTS[number % len(COUNTS)] for number in range(count)]
    pictures = [picture(red, draw.choice(BLUE_COUNTS), draw) for red in reds]
    return [
        {"prompt": QUESTION, "answer": str(red), "image": as_data_url(file)}
        for red, file in zip(reds, pictures, strict=True)
    ]


if __name__ == "__main__":
    draw = random.Random(0)
    for name, count in {"circles_train": 160, "circles_eval": 100}.items():
        (CONF_DIR / "data" / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows(count, draw)))
