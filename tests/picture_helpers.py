"""Pictures, an environment that shows them, and an agent that sends them."""

import base64
import io
import struct
import zlib

import numpy as np
import PIL.Image

from trimtab import Environment, Observation, Step, Task
from trimtab.images import Image


def plain(colour, size=(8, 6), mode="RGB"):
    return PIL.Image.new(mode, size, colour)


def noise(side, seed=0):
    return Image.of(np.random.default_rng(seed).integers(0, 256, (side, side, 3), np.uint8))


def saved(picture, kind="PNG", **options):
    picture.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def b64(data):
    return base64.b64encode(data).decode()


def claiming(side):
    """Returns a small PNG whose header says that it has `side` pixels each way."""
    png, header = saved(plain("red")), b"IHDR" + struct.pack(">IIBBBBB", side, side, 8, 2, 0, 0, 0)
    return png[:12] + header + struct.pack(">I", zlib.crc32(header)) + png[33:]


RED, BLUE = Image.of(plain("red")), Image.of(plain("blue"))


class Camera(Environment):
    """Shows the task's colour, and another from its tool. Every text is the same."""

    instructions = "Look."
    shows_images = True

    def tasks(self):
        return [Task(name, {"colour": name}) for name in ("red", "broken", "blue")]

    def reset(self, task, seed):
        colour = task.data["colour"]
        return Observation("Here.", images=[RED.png[:50] if colour == "broken" else plain(colour)])

    def step(self, action):
        return Step(Observation("Done."), done=True, success=True)

    def tools(self):
        return [self.photo]

    def photo(self, colour: str):
        """Takes a photo."""
        return plain(colour) if colour == "blue" else Observation("Taken.", images=[plain(colour)])


def name_the_colour(task):
    """An agent that shows the task's colour, or else sends the task's `url`."""
    from openai import OpenAI

    url = (
        task.get("url")
        or Image.of(plain(task["colour"], (task.get("side", 16),) * 2)).to_data_url()
    )
    parts = [{"type": "text", "text": "Colour?"}, {"type": "image_url", "image_url": {"url": url}}]
    messages = [{"role": "user", "content": parts}]
    answer = OpenAI().chat.completions.create(model="any", messages=messages)
    return answer.choices[0].message.content.strip() == task.get("colour")
