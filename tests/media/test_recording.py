"""Sound files as people send them, against the signal that they were made from."""

import io
import os
import struct
import subprocess
import sys
import threading

import numpy as np
import pytest

from stretto.errors import RequestError
from stretto.media import recording
from stretto.media.log_mel import RATE
from stretto.media.recording import Recording
from tests.support.speech import encoded, muxed

SECONDS = 6


def tones(rate, seconds=SECONDS):
    """A different one on each side."""
    times = np.arange(seconds * rate)[:, None] / rate
    return (0.4 * np.sin(2 * np.pi * times * [440, 1250])).astype(np.float32)


def heard(source):
    return np.concatenate(list(Recording(source, "file").samples()))


def assert_both_tones(samples, seconds=SECONDS):
    """Each at half its height, and no clicks. Lossy formats may shift them and pad the ends."""
    assert samples.dtype == np.float32
    assert len(samples) / RATE == pytest.approx(seconds, abs=0.15)
    middle = samples[RATE // 2 : -RATE // 2]
    angles = 2 * np.pi * np.arange(len(middle))[:, None] / RATE * [440, 1250]
    waves = np.hstack([np.sin(angles), np.cos(angles)])
    fit = np.linalg.lstsq(waves, middle)[0]
    assert np.hypot(fit[:2], fit[2:]) == pytest.approx(0.2, abs=0.02)
    assert np.abs(middle - waves @ fit).max() < 0.06


FILES = {
    "WAV at 8 kHz": lambda: encoded(tones(8000), 8000, "WAV"),
    "WAV in mu-law": lambda: encoded(tones(8000), 8000, "WAV", "ULAW"),
    "WAV of bytes": lambda: encoded(tones(11025), 11025, "WAV", "PCM_U8"),
    "WAV of floats": lambda: encoded(tones(RATE), RATE, "WAV", "FLOAT"),
    "WAV at 192 kHz": lambda: encoded(tones(192000), 192000, "WAVEX", "PCM_24"),
    "RF64": lambda: encoded(tones(22050), 22050, "RF64"),
    "AIFF": lambda: encoded(tones(44100), 44100, "AIFF"),
    "FLAC": lambda: encoded(tones(44100), 44100, "FLAC"),
    "MP3": lambda: encoded(tones(44100), 44100, "MP3"),
    "MP3 at 8 kHz": lambda: encoded(tones(8000), 8000, "MP3"),
    "MP3 with a tag": lambda: muxed(tones(48000), 48000, "mp3", "mp3"),
    "Ogg Vorbis": lambda: encoded(tones(32000), 32000, "OGG"),
    "Ogg Opus": lambda: encoded(tones(48000), 48000, "OGG", "OPUS"),
    "MP3 with padding": lambda: bytes(99) + encoded(tones(44100), 44100, "MP3") + bytes(20000),
    "M4A": lambda: muxed(tones(44100), 44100, "ipod", "aac"),
    "M4A in fragments": lambda: muxed(
        tones(44100), 44100, "mp4", "aac", movflags="empty_moov", frag_duration="500000"
    ),
    "AAC": lambda: muxed(tones(44100), 44100, "adts", "aac"),
    "WebM": lambda: muxed(tones(48000), 48000, "webm", "libopus"),
    "WebM with no duration": lambda: muxed(tones(48000), 48000, "webm", "libopus", live="1"),
    "Matroska of integers": lambda: muxed(tones(24000), 24000, "matroska", "pcm_s16le"),
}


@pytest.mark.parametrize("kind", FILES)
def test_each_format_is_mixed_down_and_resampled(kind):
    assert_both_tones(heard(FILES[kind]()))


def test_every_kind_of_source_gives_the_same_samples(tmp_path):
    values = (tones(22050) * 32767).astype(np.int16)
    data, path = encoded(values, 22050, "WAV"), tmp_path / "wrongly named.mp3"
    path.write_bytes(data)
    within = io.BytesIO(b"other" + data)
    within.seek(5)
    os.mkfifo(tmp_path / "pipe")
    threading.Thread(target=(tmp_path / "pipe").write_bytes, args=[data], daemon=True).start()
    for source in (tmp_path / "pipe", path, str(path), within, within, (values, 22050)):
        np.testing.assert_allclose(heard(source), heard(data), atol=1e-6)
    assert not within.closed


@pytest.mark.parametrize("riff, size", [(0, 0), (36, 0), (2**32 - 1, 2**32 - 1), (2**31, 2**31)])
def test_a_wav_that_was_written_to_a_pipe_runs_to_its_end(riff, size):
    data = bytearray(FILES["WAV at 8 kHz"]())
    struct.pack_into("<I", data, 4, riff)
    struct.pack_into("<I", data, data.index(b"data") + 4, size)
    assert_both_tones(heard(data))


def test_a_flac_of_unknown_length_runs_to_its_end():
    data = bytearray(FILES["FLAC"]())
    data[22:26] = bytes(4)
    assert Recording(data, "file").duration_s is None
    assert_both_tones(heard(data))


@pytest.mark.parametrize("rate, channels", [(44100, 2), (48000, 1), (22050, 2), (8000, 1)])
def test_an_mp3_with_no_count_of_its_frames_runs_to_its_end(rate, channels):
    """Its loud start has large frames, so a guess from the first of them falls short."""
    noise = np.random.default_rng(0).uniform(-0.5, 0.5, (rate, 2)).astype(np.float32)
    samples = np.vstack([noise, tones(rate)])[:, :channels]
    data = encoded(samples, rate, "MP3", bitrate_mode="VARIABLE")
    bare = data[data.index(data[:2], data.index(b"Xing") + 150) :]
    assert len(heard(bare)) / RATE == pytest.approx(SECONDS + 1, abs=0.25)


@pytest.mark.parametrize("kind", ["MP3", "MP3 with a tag"])
def test_mp3_files_that_were_joined_are_read_to_the_last(kind):
    assert len(heard(FILES[kind]() * 3)) / RATE == pytest.approx(3 * SECONDS, abs=0.4)


@pytest.mark.parametrize(
    "kind", ["WAV at 8 kHz", "FLAC", "MP3", "Ogg Opus", "WebM", "M4A in fragments", "AAC"]
)
def test_a_file_that_is_cut_off_gives_what_it_holds(kind):
    data = FILES[kind]()
    samples = heard(data[: len(data) * 2 // 3])
    assert 2.5 <= len(samples) / RATE <= 4.5
    assert_both_tones(samples, len(samples) / RATE)


def closed_file():
    with io.BytesIO() as file:
        return file


def damaged_flac():
    data = bytearray(FILES["FLAC"]())
    data[30000:34000] = bytes(4000)
    return data


@pytest.mark.parametrize(
    "make, cause",
    [
        (lambda: b"", "is empty"),
        (lambda: b"Dear diary", "not a sound file"),
        (lambda: b"#EXTM3U\n#EXTINF:1,\nother.wav\n", "not a sound file"),
        (lambda: b"ffconcat version 1.0\nfile other.wav\n", "not a sound file"),
        (lambda: b"ID3\x04\0\0\x7f\x7f\x7f\x7f", "not a sound file"),
        (lambda: FILES["WAV at 8 kHz"]()[:30], "cannot be decoded as WAV"),
        (lambda: FILES["M4A"]()[:20000], "cannot be decoded as M4A"),
        (damaged_flac, "cannot be decoded as FLAC"),
        (lambda: encoded(np.zeros(0), RATE, "WAV"), "no samples"),
        (lambda: encoded(np.array([0, np.nan]), RATE, "WAV", "FLOAT"), "NaN"),
        (lambda: encoded(np.zeros(9), 1, "WAV"), "a rate of 1 "),
        (lambda: (np.array([np.inf]), RATE), "infinite"),
        (lambda: (tones(RATE).T, RATE), r"\[frames, channels\]"),
        (lambda: (tones(RATE) * 32768, RATE), "divide them by 32768"),
        (lambda: ([[0.1, 0.2], [0.3]], RATE), "cannot be read"),
        (closed_file, "closed file"),
        (lambda: "a\0.wav", "null"),
        (lambda: (tones(RATE), 0), "a rate of 0 "),
        (lambda: tones(RATE), r"\(samples, rate\)"),
        (lambda: "no such file.wav", "no such file.wav.*cannot be read"),
    ],
)
def test_a_refusal_names_the_field_and_the_cause(make, cause):
    with pytest.raises(RequestError, match=f"^file .*{cause}") as refusal:
        heard(make())
    assert refusal.value.param == "file"


def test_without_av_its_formats_are_refused_by_name(monkeypatch):
    webm, mp3 = FILES["WebM"](), FILES["MP3"]()
    monkeypatch.setitem(sys.modules, "av", None)
    assert_both_tones(heard(mp3))
    with pytest.raises(RequestError, match=r"is WebM.*stretto\[speech\]"):
        heard(webm)


def test_the_limits_are_checked_before_decoding(tmp_path):
    data = bytearray(FILES["FLAC"]())
    data[22:26] = (25 * 3600 * 44100).to_bytes(4)
    with pytest.raises(RequestError, match="limit of 24 hours"):
        Recording(data, "file")
    with (tmp_path / "sparse.wav").open("w+b") as file:
        file.truncate(recording.MAX_BYTES + 1)
        with pytest.raises(RequestError, match=r"limit of 4(\.0+)? GiB"):
            Recording(file, "file")


def test_a_file_that_does_not_say_its_length_is_stopped_at_the_limit(monkeypatch):
    monkeypatch.setattr(recording, "MAX_HOURS", 2 / 3600)
    silent = Recording(FILES["WebM with no duration"](), "file")
    assert silent.duration_s is None
    with pytest.raises(RequestError, match="longer than the limit"):
        list(silent.samples())


def test_three_hours_are_decoded_in_a_few_megabytes(tmp_path):
    path, hours = tmp_path / "long.wav", 3
    with path.open("wb") as file:
        file.write(encoded(np.zeros(0), 8000, "WAV"))
        file.truncate(file.tell() + hours * 3600 * 8000 * 2)
    script = """if True:
        import sys, psutil
        from stretto.media.recording import Recording
        count, resident = 0, []
        for index, piece in enumerate(Recording(sys.argv[1], "file").samples()):
            count += len(piece)
            if index % 50 == 0:
                resident.append(psutil.Process().memory_info().rss)
        print(count, max(resident))
    """
    output = subprocess.check_output([sys.executable, "-c", script, path])
    count, most_bytes = map(int, output.split())
    assert count == hours * 3600 * RATE  # 690 MB as floats
    assert most_bytes < 80e6  # with Python and numpy
