"""Messages survive the socket, however it cuts them."""

import socket

import pytest

from stretto import SamplingParams
from stretto.engine.request import Request
from stretto.worker import messages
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
