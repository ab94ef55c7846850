"""The worker's one thread: it obeys the front's commands, and gives each stage a step in turn."""

import gc
import logging
import socket
import traceback
from contextlib import suppress
from pathlib import Path

from stretto.errors import ConfigError, ModelError, StrettoError
from stretto.stages.generate import GenerateStage
from stretto.stages.host import Host
from stretto.stages.stage import Stage
from stretto.worker import messages
from stretto.worker.framing import MessageReader, frame
from stretto.worker.outbox import Outbox


def work(connection: socket.socket, log_level: int) -> int:
    """Runs until the front goes away, and returns the process's exit status."""
    logger = logging.getLogger("stretto")
    logger.addHandler(_LogForwarder(connection))
    logger.setLevel(log_level)
    logger.propagate = False
    try:
        _Worker(connection).run()
    except (EOFError, ConnectionError):
        pass
    except Exception as error:
        with suppress(ConnectionError):
            connection.sendall(frame(_describe(error)))
        return 1
    return 0


class _Worker:
    def __init__(self, connection: socket.socket) -> None:
        self._outbox = Outbox(connection)
        self._inbox = MessageReader[messages.Command](connection, messages.Command)
        self._host: Host | None = None
        self._stages: dict[str, Stage] = {}

    def run(self) -> None:
        while True:
            stepped = False
            for name, stage in tuple(self._stages.items()):  # a command may load another
                if not stage.launch():
                    continue
                stepped = True
                for command in self._inbox.read_whole():
                    self._obey(command)
                self._outbox.add_step(name, stage.land())
            if not stepped:
                self._outbox.flush()
                for command in self._inbox.read(wait=True):
                    self._obey(command)

    def _obey(self, command: messages.Command) -> None:
        self._outbox.hurry()
        match command:
            case messages.Add(name, request):
                self._stages[name].add(request)
            case messages.Abort(name, request_id, choice):
                self._stages[name].abort(request_id, choice)
            case messages.Pause(name, request_id):
                self._stages[name].pause(request_id)
            case messages.Resume(name, request_id):
                self._stages[name].resume(request_id)
            case messages.AskStats(name):
                self._outbox.send(messages.Stats(name, self._stages[name].stats()))
            case messages.Load():
                self._load(command)

    def _load(self, command: messages.Load) -> None:
        if self._host is None:
            self._host = Host(command.config)
        stage = GenerateStage(Path(command.path), command.config, self._host)
        self._stages[command.stage] = stage
        # What exists now lives for ever, and a collection that walked it would stall a step.
        gc.freeze()
        self._outbox.send(messages.Loaded(command.stage, stage.info))


class _LogForwarder(logging.Handler):
    """Hands records to the front, whose logging settings are the user's."""

    def __init__(self, connection: socket.socket) -> None:
        super().__init__()
        self._connection = connection

    def emit(self, record: logging.LogRecord) -> None:
        report = messages.Logged(record.name, record.levelno, _encodable(self.format(record)))
        with suppress(ConnectionError):
            self._connection.sendall(frame(report))


def _describe(error: Exception) -> messages.Failed:
    trace = _encodable("".join(traceback.format_exception(error)))
    reason = _encodable(str(error))
    if isinstance(error, ConfigError):
        return messages.Failed("config", reason, trace)
    if isinstance(error, ModelError):
        return messages.Failed("model", reason, trace)
    if not isinstance(error, StrettoError):
        reason = f"The worker process failed with {type(error).__name__}: {reason}"
    return messages.Failed("engine", reason, trace)


def _encodable(text: str) -> str:
    return text.encode(errors="backslashreplace").decode()
