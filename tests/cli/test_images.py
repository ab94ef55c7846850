"""`stretto run` with images."""

import os
import pty
import select
import subprocess

import pytest

from stretto import LLM, SamplingParams
from stretto.cli.attachments import read_typed_path
from stretto.loading.hub import resolve_model
from tests.cli.test_commands import STRETTO, stretto
from tests.support.image_chats import build_chat_model
from tests.support.images import SMOLVLM, message, noise, photograph

GREEDY = ["--temperature", "0", "--max-tokens", "12"]


def test_several_images_come_before_the_question(tmp_path):
    folder, images, flags = build_chat_model(tmp_path, "gemma3"), [noise(9, 9), noise(7, 30)], []
    for index, image in enumerate(images):
        image.save(path := tmp_path / f"{index}.png")
        flags += ["--image", path]
    params = SamplingParams(temperature=0, max_tokens=12)
    (output,) = LLM(folder, threads=1).chat([message(*images, "What?")], params)
    shown = stretto("run", folder, "What?", *flags, *GREEDY, "--threads", "1").stdout
    assert [*filter(str.isprintable, shown)] == [*filter(str.isprintable, output.outputs[0].text)]


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--image", "absent.png"], "'absent.png' cannot be read"),
        (["--image", __file__], "is not an image"),
        (["--image", "a.png", "--audio", "a.wav"], "--audio takes"),
        (["--language", "en"], "Give --audio"),
    ],
)
def test_a_mistake_shows_before_the_model_is_looked_for(flags, cause):
    (line,) = stretto("run", "./absent", "What?", *flags).stderr.splitlines()
    assert cause in line


@pytest.mark.parametrize("typed", ["a b.png", "'a b.png' ", r"a\ b.png", '"a b.png"'])
def test_a_dropped_files_name_is_unquoted(typed):
    assert read_typed_path(typed) == "a b.png"


@pytest.mark.slow
def test_a_terminal_chat_takes_images_at_its_start_and_later():
    ours, theirs = pty.openpty()
    flags = ["--image", photograph("chelsea"), "--detail", "low", *GREEDY]
    command = [*STRETTO, "run", resolve_model(SMOLVLM), *flags]
    with subprocess.Popen(command, stdin=theirs, stdout=theirs, stderr=theirs) as process:

        def reply(line=None):
            if line is not None:
                os.write(ours, f"{line}\n".encode())
            shown = b""
            while not shown.endswith(b"> "):
                assert select.select([ours], [], [], 60)[0], shown
                shown += os.read(ours, 4096)
            return shown.decode().lower()

        try:
            reply()
            assert "cat" in reply("What animal is this?")
            assert "cannot be read" in reply("/image absent.png")
            reply(f"/image {photograph('coffee')}")
            assert "cup" in reply("What drink is this?")
        finally:
            process.kill()
            os.close(ours)
            os.close(theirs)
