"""Whatever its format, an image becomes upright RGB, or is refused before it costs anything."""

import io

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import ExifTags, Image, ImageFile, ImageOps

from stretto import RequestError
from stretto.media.images import limits
from stretto.media.images.access import Access
from stretto.media.images.picture import open_pictures
from stretto.text.parts import ImagePart
from tests.support.images import decoded, noise, opened, photograph, png_claiming, saved
from tests.text.vocabularies import seeded

FORMATS = ["JPEG", "PNG", "GIF", "BMP", "WEBP", "TIFF", "AVIF"]
CAT = Image.open(photograph("chelsea")).resize((90, 60))
PIXELS = np.asarray(CAT)


def distance(ours, theirs):
    return np.abs(ours.astype(int) - np.asarray(theirs)).mean()


@pytest.mark.parametrize("kind", FORMATS)
def test_each_format_is_recognised_by_its_content(kind):
    assert distance(decoded(saved(CAT, kind)), CAT) < 6


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "TIFF", "AVIF"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_a_turned_photograph_is_made_upright(kind, orientation):
    tagged = CAT.copy()
    tagged.getexif()[ExifTags.Base.Orientation] = orientation
    upright = ImageOps.exif_transpose(tagged)
    data = saved(CAT, kind, exif=tagged.getexif().tobytes())
    assert distance(decoded(data), upright) < 6
    assert np.array_equal(decoded(Image.open(io.BytesIO(data))), decoded(data))


@pytest.mark.filterwarnings("ignore:Corrupt EXIF")
@pytest.mark.parametrize("exif", [b"Exif\0\0garbage", b"Exif\0\0II*\0\xff\xff\0\0"])
def test_damaged_tags_do_not_spoil_an_image(exif):
    assert distance(decoded(saved(CAT, "JPEG", exif=exif)), CAT) < 6


@pytest.mark.parametrize(("kind", "mode"), [("PNG", "RGBA"), ("PNG", "LA"), ("WEBP", "RGBA")])
def test_transparency_lies_over_white(kind, mode):
    image = Image.fromarray(np.array([[[0, 0, 0, alpha] for alpha in (0, 51, 255)]], np.uint8))
    pixels = decoded(saved(image.convert(mode), kind, lossless=True))
    assert pixels.tolist() == [[[255] * 3, [204] * 3, [0] * 3]]


@pytest.mark.parametrize("kind", ["PNG", "GIF"])
def test_a_palette_gives_its_colours_and_its_clear_entry_is_white(kind):
    image = Image.frombytes("P", (3, 1), bytes([0, 1, 2]))
    image.putpalette([200, 0, 0, 0, 100, 0, 0, 0, 50])
    pixels = decoded(saved(image, kind, transparency=1))
    assert pixels.tolist() == [[[200, 0, 0], [255, 255, 255], [0, 0, 50]]]


@pytest.mark.parametrize(("kind", "dtype"), [("PNG", "<u2"), ("TIFF", ">u2"), ("TIFF", "<i4")])
def test_sixteen_bits_are_rescaled_and_not_clipped(kind, dtype):
    levels = np.arange(256).reshape(16, 16)
    pixels = decoded(saved(Image.fromarray((levels * 257).astype(dtype)), kind))
    assert np.array_equal(pixels, np.dstack([levels] * 3))


def test_a_sixteen_bit_image_may_have_a_clear_level():
    image = Image.fromarray(np.array([[0, 257]], np.uint16))
    assert decoded(saved(image, transparency=0))[0, :, 0].tolist() == [255, 1]


@pytest.mark.parametrize("kind", ["JPEG", "TIFF"])
def test_cmyk_keeps_its_colours(kind):
    assert distance(decoded(saved(CAT.convert("CMYK"), kind)), CAT) < 6


@pytest.mark.parametrize("kind", ["GIF", "PNG", "WEBP", "TIFF", "MPO"])
def test_of_several_frames_the_first_is_taken(kind):
    data = saved(CAT, kind, save_all=True, append_images=[ImageOps.invert(CAT)])
    assert distance(decoded(data), CAT) < 6


@pytest.mark.parametrize(
    "source",
    [
        PIXELS,
        PIXELS.transpose(2, 0, 1),
        PIXELS / 255,
        PIXELS.astype(np.float32),
        PIXELS.astype(np.int64),
        PIXELS.astype(np.uint16) * 257,
        np.dstack([PIXELS, np.full((60, 90), 255, np.uint8)]),
        bytearray(saved(CAT)),
        io.BytesIO(saved(CAT)),
    ],
    ids=range(9),
)
def test_arrays_and_buffers_give_the_same_pixels(source):
    assert np.array_equal(decoded(source), PIXELS)


@pytest.mark.parametrize("mode", ["1", "L", "P", "I", "F", "YCbCr", "HSV", "RGBX", "RGBa", "PA"])
def test_a_callers_image_may_have_any_mode_and_is_left_unchanged(mode):
    image = CAT.convert({"PA": "P", "RGBa": "RGBA"}.get(mode, "RGB")).convert(mode)
    before = image.tobytes()
    assert abs(decoded(image).mean() - PIXELS.mean()) < 8
    assert (image.mode, image.tobytes()) == (mode, before)


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        (b"", "not an image"),
        (b"<svg xmlns='http://www.w3.org/2000/svg'/>", "JPEG, PNG, GIF"),
        (saved(CAT, "EPS"), "not an image"),
        (saved(CAT, "PCX"), "not an image"),
        (5, "must be a URL"),
        (np.zeros((2, 8, 8, 3)), r"shape \(2, 8, 8, 3\)"),
        (np.zeros((0, 8, 3)), "8×0"),
        (PIXELS / 127 - 1, "black is 0"),
        (np.full((2, 2), np.nan), "nan"),
    ],
    ids=range(9),
)
def test_what_is_no_image_is_refused(source, cause):
    with pytest.raises(RequestError, match=cause) as caught:
        decoded(source)
    assert caught.value.param == "messages"


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", FORMATS)
@pytest.mark.parametrize("share", [0.01, 0.5, 0.95])
def test_a_file_that_is_cut_off_is_refused(kind, share):
    data = saved(noise(64, 64), kind)
    with pytest.raises(RequestError, match="damaged"):
        decoded(data[: int(len(data) * share)])


SMALL_FILES = [saved(CAT.resize((9, 6)), kind) for kind in FORMATS]


@pytest.mark.filterwarnings("ignore")
@settings(seeded, max_examples=300)
@given(data=st.sampled_from(SMALL_FILES), at=st.integers(0, 400), byte=st.integers(0, 255))
def test_a_damaged_file_gives_an_image_or_a_refusal(data, at, byte):
    damaged = bytearray(data)
    damaged[at % len(data)] = byte
    try:
        picture = opened(damaged)
        assert max(picture.size) > 1000 or picture.decode().mode == "RGB"
    except RequestError as error:
        assert str(error).startswith("The image ")


@pytest.fixture
def no_decoding(monkeypatch):
    monkeypatch.setattr(ImageFile.ImageFile, "load", lambda _: pytest.fail("it was decoded"))


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("size", [(40_000, 40_000), (12_000, 11_000), (1, 70_000)])
def test_too_many_pixels_are_refused_from_the_header(no_decoding, size):
    with pytest.raises(RequestError, match="120,000,000 pixels"):
        opened(png_claiming(*size))


def test_the_limits_of_a_request_are_checked_from_the_headers(no_decoding, monkeypatch):
    def open_all(data, count):
        return list(open_pictures([ImagePart(data, f"image {i}") for i in range(count)], Access()))

    photo = png_claiming(8064, 6048)
    assert [picture.size for picture in open_all(photo, 40)] == [(8064, 6048)] * 40
    with pytest.raises(RequestError, match=r"image 41 .* pixels"):
        open_all(photo, 42)
    with pytest.raises(RequestError, match="101 images, but the limit is 100"):
        open_all(photo, 101)
    monkeypatch.setattr(limits, "MOST_REQUEST_BYTES", 2 * len(photo))
    with pytest.raises(RequestError, match=r"image 2 .* bytes"):
        open_all(photo, 3)
    with pytest.raises(RequestError, match=r"larger than 64\.0 MiB"):
        opened(photo + bytes(limits.MOST_FILE_BYTES))
