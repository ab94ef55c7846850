"""Data URLs are read however they are spelled, and files only where the flag allows."""

import base64
import os
from urllib.parse import quote

import pytest

from stretto import ConfigError, RequestError
from stretto.config import EngineConfig
from stretto.media.images.access import Access
from tests.support.images import noise, opened, saved

FILE = saved(noise(20, 19)) + b"\0"
TEXT = base64.b64encode(FILE).decode()


@pytest.mark.parametrize(
    "url",
    [
        f"data:image/jpeg;base64,{TEXT}",
        f"data:application/octet-stream;charset=utf-8;base64,{TEXT}",
        f" DATA:;BASE64, {TEXT}\n",
        "data:image/png;base64," + base64.encodebytes(FILE).decode().replace("\n", "\r\n"),
        "data:image/png;base64," + base64.urlsafe_b64encode(FILE).decode().rstrip("="),
        "data:image/png;base64," + quote(base64.encodebytes(FILE), safe=""),
        TEXT,
    ],
    ids=range(7),
)
def test_a_data_url_is_read_however_it_is_spelled(url):
    assert opened(url).content == FILE


@pytest.mark.parametrize(
    ("url", "cause"),
    [
        (f"data:image/png;base64,{TEXT.encode()}", "not valid base64"),
        ("data:image/png;base64,é\ud800", "not valid base64"),
        ("data:image/png;base64,", "not an image"),
        ("data:image/svg+xml,<svg/>", "Write it as data:image/png;base64"),
        ("blob:1234", "must be a data, http, https or file URL"),
        ("", "must be a data"),
    ],
    ids=range(6),
)
def test_a_malformed_url_is_refused(url, cause):
    with pytest.raises(RequestError, match=cause) as caught:
        opened(url)
    assert str(caught.value).encode()


@pytest.fixture
def allowed(tmp_path):
    """A folder that is allowed through a link, beside one whose name starts alike."""
    for name in ("photos", "photos-private"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "a b.png").write_bytes(FILE)
    (tmp_path / "link").symlink_to("photos")
    return Access.of(EngineConfig("model", allow_media_dir=[str(tmp_path / "link")]))


def test_a_file_needs_the_flag_unless_the_program_gives_a_path(tmp_path, allowed):
    path = tmp_path / "photos" / "a b.png"
    assert opened(path).content == FILE
    (tmp_path / "photos" / "alias").symlink_to(path)
    urls = [path.as_uri(), f"file://localhost{path}", f"file:{path}", str(path)]
    for url in [*urls, f"file://{tmp_path}/link/alias"]:
        assert opened(url, allowed).content == FILE
        with pytest.raises(RequestError, match="--allow-media-dir"):
            opened(url)


@pytest.mark.parametrize(
    "name",
    [
        "photos-private/a b.png",
        "photos-private/absent.png",
        "photos/../photos-private/a b.png",
        "photos/%2e%2e/photos-private/a b.png",
        "photos/out/a b.png",
        "photos/loop/../out/a b.png",
        "photos/a%00.png",
    ],
)
def test_no_way_leads_out_of_the_folder(tmp_path, allowed, name):
    (tmp_path / "photos" / "out").symlink_to(tmp_path / "photos-private")
    (tmp_path / "photos" / "loop").symlink_to("loop")
    with pytest.raises(RequestError, match="not in an allowed folder"):
        opened(f"file://{tmp_path}/{name}", allowed)


def test_only_regular_files_are_read(tmp_path, allowed):
    os.mkfifo(tmp_path / "photos" / "pipe")
    for name, cause in (("pipe", "regular file"), (".", "regular file"), ("absent", "No such")):
        with pytest.raises(RequestError, match=cause):
            opened(f"file://{tmp_path}/photos/{name}", allowed)


@pytest.mark.parametrize(
    ("field", "entry"),
    [
        *(("allow_media_host", host) for host in ("", "*", "http://a", "a,b", "a:b", "a/b")),
        *(("allow_media_dir", folder) for folder in ("", "./absent")),
    ],
)
def test_a_flag_that_could_never_match_is_refused(field, entry):
    with pytest.raises(ConfigError, match=field.replace("_", "-")):
        Access.of(EngineConfig("model", **{field: [entry]}))


def test_a_host_is_allowed_on_its_port_or_on_any():
    access = Access.of(EngineConfig("model", allow_media_host=["LocalHost:81", "::1"]))
    assert access.allows_host("localhost", 81)
    assert access.allows_host("::1", 82)
    assert not access.allows_host("localhost", 82)
