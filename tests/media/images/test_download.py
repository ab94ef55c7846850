"""Images are fetched from allowed hosts only. Every address here is one of the test's own."""

import pytest

from stretto import RequestError
from stretto.config import EngineConfig
from stretto.media.images import limits
from stretto.media.images.access import Access
from tests.support.image_host import FILE, image_host
from tests.support.images import opened


@pytest.fixture
def host():
    with image_host() as server:
        yield server


@pytest.fixture
def other():
    with image_host() as server:
        yield server


def allowing(*hosts):
    return Access.of(EngineConfig("model", allow_media_host=hosts))


def test_a_url_is_refused_unasked_unless_its_host_is_allowed(host, other):
    urls = [host.url, f"https://{host.host}", f"http://{other.host}@{host.host}"]
    for access in (allowing(), allowing(other.host), allowing("localhost")):
        for url in urls:
            with pytest.raises(RequestError, match=f"{host.host}.*--allow-media-host"):
                opened(url, access)
    assert host.asked == other.asked == []
    assert opened(f"{host.url}/a é.png?b=%20#c", allowing("127.0.0.1")).content == FILE
    assert host.asked == ["/a%20%C3%A9.png?b=%20"]


def test_each_redirect_is_checked(host, other, tmp_path):
    url = f"{host.url}/to?/to?{other.url}/a.png"
    with pytest.raises(RequestError, match=f"redirected to '{other.host}'.*--allow-media-host"):
        opened(url, allowing(host.host))
    assert other.asked == []
    assert opened(url, allowing(host.host, other.host)).content == FILE

    (tmp_path / "a.png").write_bytes(FILE)
    access = Access(allowing(host.host).hosts, (tmp_path,))
    with pytest.raises(RequestError, match="no http or https host"):
        opened(f"{host.url}/to?file://{tmp_path}/a.png", access)


@pytest.mark.parametrize(
    ("path", "cause"),
    [
        ("/absent", "status 404"),
        ("/loop", "more than 5 times"),
        ("/nonsense", "could not be fetched"),
        ("/huge", "larger than"),
        ("/endless", "larger than"),
    ],
)
def test_a_bad_answer_is_refused(host, monkeypatch, path, cause):
    monkeypatch.setattr(limits, "MOST_FILE_BYTES", 2**20)
    with pytest.raises(RequestError, match=cause) as caught:
        opened(host.url + path, allowing(host.host))
    assert "secret" not in str(caught.value)


@pytest.mark.parametrize(
    ("path", "limit"),
    [
        ("/held", "MOST_SILENCE_S"),
        ("/slow-headers", "MOST_DOWNLOAD_S"),
        ("/slow-body", "MOST_DOWNLOAD_S"),
    ],
)
def test_a_slow_server_is_given_up_on(host, monkeypatch, path, limit):
    monkeypatch.setattr(limits, limit, 0.2)
    with pytest.raises(RequestError, match="took too long"):
        opened(host.url + path, allowing(host.host))


def test_a_server_that_speaks_no_tls_is_refused(host):
    with pytest.raises(RequestError, match="could not be fetched"):
        opened(f"https://{host.host}/a.png", allowing(host.host))
