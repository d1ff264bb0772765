"""What `Image.of` reads, and what it refuses."""

import os
import pickle
import subprocess
import sys

import numpy as np
import PIL.Image
import pytest
from hypothesis import given
from hypothesis import strategies as st

from picture_helpers import BLUE, RED, b64, claiming, noise, plain, saved
from trimtab import Observation, images
from trimtab.errors import ImageError
from trimtab.images import Image, content_of, content_text, join_contents


def paletted():
    return plain((200, 10, 10)).quantize()


@pytest.mark.parametrize(
    ("source", "colour"),
    [
        (saved(plain((200, 10, 10)), "JPEG"), (200, 10, 10)),
        (saved(plain((0, 255, 255, 0), mode="CMYK"), "JPEG"), (255, 0, 0)),
        (saved(plain("red"), "MPO", save_all=True, append_images=[plain("blue")]), (255, 0, 0)),
        (saved(plain((200, 10, 10)), "WEBP"), (200, 10, 10)),
        (saved(plain((0, 0, 0, 0), mode="RGBA"), "WEBP"), (255, 255, 255)),
        (saved(plain((0, 0, 0, 128), mode="RGBA")), (127, 127, 127)),
        (saved(plain((0, 0), mode="LA")), (255, 255, 255)),
        (saved(plain(90, mode="L")), (90, 90, 90)),
        (saved(plain(1, mode="1")), (255, 255, 255)),
        (saved(plain(0x4000, mode="I;16")), (64, 64, 64)),
        (saved(plain(0x4000, mode="I;16"), transparency=0x4000), (255, 255, 255)),
        (saved(paletted()), (200, 10, 10)),
        (saved(paletted(), transparency=0), (255, 255, 255)),
        (saved(plain("red"), transparency=(255, 0, 0)), (255, 255, 255)),
        (np.full((6, 8, 3), 0.5), (128, 128, 128)),
        (np.full((6, 8, 1), 7), (7, 7, 7)),
        (np.ones((6, 8), bool), (255, 255, 255)),
        (np.full((6, 8, 3), 0x4000, np.uint16), (64, 64, 64)),
    ],
    ids=lambda value: "" if not isinstance(value, tuple) else str(value),
)
def test_ordinary_pictures_become_rgb(source, colour):
    picture = Image.of(source).to_pil()
    assert (picture.mode, picture.size) == ("RGB", (8, 6))
    assert picture.getpixel((4, 3)) == pytest.approx(colour, abs=3)


def test_a_photo_is_turned_upright_and_loses_its_metadata():
    (picture := plain("blue", (32, 16))).paste("red", (0, 0, 16, 16))
    (exif := PIL.Image.Exif())[0x0112] = 6
    image = Image.of(saved(picture, "JPEG", exif=exif, icc_profile=b"private"))
    assert (image.width, image.height) == (16, 32)
    assert image.to_pil().getpixel((8, 4)) == pytest.approx((255, 0, 0), abs=8)
    assert image.to_pil().info == {}


def test_a_picture_is_its_pixels_and_shape_however_it_is_given(tmp_path):
    (path := tmp_path / "red.webp").write_bytes(saved(plain("red"), "WEBP", lossless=True))
    sources = [path, str(path), np.asarray(plain("red")), bytearray(RED.png), RED]
    inline = [RED.to_data_url(), b64(RED.png), "\n".join(b64(RED.png))]
    same = {*map(Image.of, sources), *map(Image.from_base64, inline)}
    assert same == {pickle.loads(pickle.dumps(RED))}
    assert len({RED, BLUE, Image.of(plain("red", (6, 8)))}) == 3


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        (b"", "not a PNG, JPEG or WebP"),
        (saved(plain("red"), "TIFF"), "not a PNG, JPEG or WebP"),
        (noise(32).png[:900], "corrupt"),
        (saved(plain("red"), save_all=True, append_images=[plain("blue")]), "animation"),
        (claiming(4097), "4097x4097"),
        (claiming(100_000), "more pixels than the limit"),
        (bytes(images.MAX_BYTES + 1), "20 MiB"),
        (np.broadcast_to(0.0, (100_000, 100_000)), "100000x100000"),
        (np.zeros((0, 4)), "4x0"),
        (np.zeros((3, 6, 8)), r"shape \[3, 6, 8\]"),
        (np.full((6, 8), 255.0), "from 0 to 1"),
        (np.full((6, 8), np.nan), "from 0 to 1"),
        (np.full((6, 8), -1), "from 0 to 255"),
        ("absent.png", "not a file"),
        (None, "should be a PIL image"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_picture_that_cannot_be_used_is_refused_with_its_cause(source, cause):
    with pytest.raises(ImageError, match=cause):
        Image.of(source)


def test_a_pipe_is_not_read(tmp_path):
    os.mkfifo(tmp_path / "pipe.png")
    with pytest.raises(ImageError, match="not a file"):
        Image.of(tmp_path / "pipe.png")


@pytest.mark.filterwarnings("ignore")
@given(st.sampled_from(["PNG", "JPEG", "WEBP"]), st.integers(0), st.binary(max_size=4))
def test_a_damaged_file_gives_a_picture_or_an_image_error(kind, place, junk):
    data = saved(noise(8).to_pil(), kind)
    place %= len(data)
    try:
        image = Image.of(data[:place] + junk + data[place + 4 :])
    except ImageError:
        return
    assert image.to_pil().size == (image.width, image.height)


def test_an_observation_copies_its_pictures_and_limits_their_total(monkeypatch):
    screen = np.array(plain("red"))
    observation = Observation("", images=screen)
    screen[:] = 0
    assert observation.images == (RED,)
    monkeypatch.setattr(images, "MAX_TOTAL_PIXELS", 50)
    assert len(Observation("", images=[RED, RED]).images) == 2
    with pytest.raises(ImageError, match="2 pictures have 96 pixels"):
        Observation("", images=[RED, BLUE])


@given(st.lists(st.sampled_from(["", "a", "b\n", RED, BLUE])))
def test_contents_join_as_texts_do(pieces):
    joined = join_contents("-", pieces)
    assert content_text(joined) == "-".join(map(str, pieces))
    assert isinstance(joined, str) == (not {RED, BLUE} & set(pieces))
    assert content_of(joined) == joined


def test_text_alone_needs_no_pillow():
    probe = """import sys; sys.modules["PIL"] = None
import trimtab.envs.sokoban.env, trimtab.rollout.episode, trimtab.serving.app
trimtab.Observation("Text")"""
    assert subprocess.run([sys.executable, "-c", probe], check=False).returncode == 0
