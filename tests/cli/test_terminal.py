"""A model's text is only ever text."""

import io
import sys

from stretto.cli.terminal import show


def test_escapes_are_disarmed_and_markup_is_left_alone(capsys):
    show("\x1b[2J\x9b31m\x1b]0;title\x07[bold]é\t🦩[/bold]\r\b\n")
    assert capsys.readouterr().out == "[2J31m]0;title[bold]é\t🦩[/bold]\n"


def test_a_character_that_the_terminal_lacks_is_replaced(monkeypatch):
    written = io.BytesIO()
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(written, encoding="ascii"))
    show("a🦩")
    assert written.getvalue() == b"a?"
