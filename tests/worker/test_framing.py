"""Messages survive the socket, however it cuts them."""

import socket
import threading

import numpy as np
import pytest

from stretto import SamplingParams
from stretto.engine.request import Request
from stretto.models.encoder import EncoderInput
from stretto.worker import framing, messages
from stretto.worker.framing import MessageReader, frame

PARAMS = SamplingParams(seed=2**64 - 1, logit_bias={5: -1.5}, stop="é", extra_args={"a": [b"x"]})
COMMANDS = [
    messages.Add("stage", Request("id", [1, 2, 3], PARAMS, -7, [[4, 5]], "salt")),
    messages.Abort("stage", "id", None),
    messages.Pause("stage", "id"),
]


@pytest.mark.parametrize("size", [1, 7, 10_000])
def test_messages_arrive_whole_and_in_order(size):
    data = b"".join(map(frame, COMMANDS))
    ours, theirs = socket.socketpair()
    with ours, theirs:
        reader = MessageReader(theirs, messages.Command)
        received = reader.read(wait=False)
        for start in range(0, len(data), size):
            ours.sendall(data[start : start + size])
            received += reader.read(wait=True)
        assert received == COMMANDS
        ours.close()
        with pytest.raises(EOFError):
            reader.read(wait=False)


def test_a_picture_arrives_in_one_turn_with_its_arrays(monkeypatch):
    monkeypatch.setattr(framing, "_PATIENCE_S", 60)
    rng = np.random.default_rng(0)
    pixels, levels = (
        rng.integers(256, size=(900, 700, 3), dtype=np.uint8),
        rng.random((256, 3), "f"),
    )
    source, axes = EncoderInput.of(pixels, 64, 3, levels), np.arange(12, dtype="i").reshape(3, 4).T
    data = frame(messages.Add("stage", Request("id", [1], PARAMS, media=[source], axes=axes)))
    ours, theirs = socket.socketpair()
    with ours, theirs:
        reader = MessageReader(theirs, messages.Command)
        assert reader.read_whole() == []
        ours.sendall(data[:10])
        threading.Thread(target=ours.sendall, args=[data[10:]]).start()
        (message,) = reader.read_whole()
    (received,) = message.request.media
    assert (received.digest, received.positions) == (source.digest, range(3, 67))
    np.testing.assert_array_equal(received.pixels(), levels[pixels, range(3)], strict=True)
    np.testing.assert_array_equal(message.request.axes, axes, strict=True)
