"""`stretto run --audio`, as a user runs it."""

import os
import pty
import select
import signal
import subprocess
import sys

from benchmarks.speech import RATE, book, prompts
from tests.support.speech import encoded, whisper_tiny


def command(audio):
    flags = ["--quantize", "q8", "--language", "en", "--audio", audio]
    return [sys.executable, "-m", "stretto", "run", whisper_tiny(), *flags]


def test_a_piped_recording_gives_only_its_text():
    mp3 = encoded(book()[4].samples, RATE, "MP3")
    result = subprocess.run(command("-"), input=mp3, capture_output=True, timeout=120)
    assert (result.returncode, result.stderr) == (0, b"")
    assert result.stdout.lower().startswith(b"he might even have been made")
    assert result.stdout.endswith(b"himself.\n")


def test_a_missing_file_is_one_sentence():
    result = subprocess.run(command("gone.mp3"), capture_output=True, text=True, timeout=120)
    assert (result.returncode, result.stdout) == (1, "")
    assert result.stderr.startswith("error: --audio ('gone.mp3') cannot be read")


def test_a_terminal_gets_a_bar_and_ctrl_c_keeps_the_text_so_far(tmp_path, ctrl_c):
    (path := tmp_path / "talk.wav").write_bytes(prompts(400, seed=1).wav())
    ours, theirs = pty.openpty()
    environment = os.environ | {"TERM": "xterm"}
    with subprocess.Popen(
        command(path), stdout=subprocess.PIPE, stderr=theirs, env=environment
    ) as process:
        first = process.stdout.read(1)
        process.send_signal(signal.SIGINT)
        text = first + process.stdout.read()
    screen = b""
    while select.select([ours], [], [], 0)[0]:
        screen += os.read(ours, 2**16)
    os.close(ours)
    os.close(theirs)
    assert process.returncode == 130
    assert len(text) > 50 and text.endswith(b"\n") and b"\x1b" not in text
    assert b"%" in screen and b"Traceback" not in screen
    assert screen.rindex(b"\x1b[?25h") > screen.rindex(b"\x1b[?25l")  # the cursor is back
