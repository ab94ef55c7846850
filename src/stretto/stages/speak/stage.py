"""The stage that speaks: it is fed text in any fragments, and sends back sound as it is made.

Each thread runs whole tasks alone, which is faster than sharing every operation between threads,
and leaves none of them spinning when another stage has its turn.
"""

import time
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from dataclasses import asdict, dataclass
from pathlib import Path

from stretto.config import EngineConfig
from stretto.engine.request import Bookmark
from stretto.errors import RequestError
from stretto.stages.host import Host
from stretto.stages.jobs import Job, JobInfo, JobStage, Work
from stretto.stages.speak.layers import Signal
from stretto.stages.speak.params import SpeechParams
from stretto.stages.speak.speech import Said, Speech
from stretto.stages.speak.utterance import Task
from stretto.stages.speak.voice import Voice

_STEP_S = 0.12  # after this, tiles start only beside an encoder that is still running
_LAST_ENCODING_S = 0.04  # an encoder that started later could make the step too long


@dataclass
class _State:
    due_s: float  # when a listener would run out of sound, or began to wait for it
    speech: Speech | None = None
    has_spoken: bool = False

    @property
    def has_first_sound(self) -> bool:
        return not self.has_spoken and self.speech is not None and self.speech.has_sound


class SpeakStage(JobStage[_State]):
    def __init__(self, path: Path, config: EngineConfig, host: Host) -> None:
        super().__init__(config.max_num_seqs, host.trace)
        self._voice = Voice(path, config.quantize)
        self._threads = host.threads
        self._pool = ThreadPoolExecutor(host.threads, "stretto-speak")
        self.info = JobInfo("speak", asdict(self._voice.traits))

    def open(self, job: Job) -> _State:
        return _State(time.monotonic())

    def step(self, ready: list[Work[_State]]) -> list[Work[_State]]:
        """Within a priority, whoever is nearest to silence goes first. A first sound ends it."""
        queue = sorted(ready, key=lambda work: (work.job.priority, work.state.due_s))
        served: list[Work[_State]] = []
        running: dict[Future[Signal], tuple[Work[_State], Task]] = {}
        start_s = time.monotonic()
        while True:
            while len(running) < self._threads:
                spent_s = time.monotonic() - start_s if served else 0.0
                is_over = spent_s > _STEP_S or any(work.state.has_first_sound for work in served)
                is_encoding = any(task.is_encoding for _, task in running.values())
                if is_over and not is_encoding:
                    break
                may_encode = not is_over and spent_s < _LAST_ENCODING_S
                for work in queue:
                    if work not in served:
                        served.append(work)
                    if task := self._start_task(work, may_encode, is_encoding):
                        running[self._pool.submit(task.run)] = work, task
                        break
                else:
                    break
            if not running:
                break
            for future in wait(running, return_when=FIRST_COMPLETED).done:
                work, task = running.pop(future)
                with work.guard():
                    task.land(future.result())
        for work in served:
            with work.guard():
                self._send(work)
        return served

    def bookmark(self, work: Work[_State]) -> Bookmark:
        """A replay reads the whole text again, since each cut depends on those before it."""
        speech = work.state.speech
        return Bookmark(tuple(speech.said)) if speech else work.job.bookmark

    def _start_task(self, work: Work[_State], may_encode: bool, is_encoding: bool) -> Task | None:
        if work.error is not None:
            return None
        with work.guard():
            if work.state.speech is None:
                delivery = self._voice.delivery(SpeechParams(**work.job.params))
                work.state.speech = Speech(
                    self._voice, delivery, Said(*work.job.bookmark.place or ())
                )
            speech = work.state.speech
            while work.inputs:
                if not isinstance(text := work.inputs.popleft().get("text"), str):
                    raise RequestError("A voice must be given text.", "input")
                speech.splitter.feed(text)
            if not may_encode:
                return speech.start_tile()
            # A step waits for every encoder, so a later clause would hold up the first sound.
            speech.read(work.is_fed, self._threads + 1 if work.state.has_spoken else 1)
            if is_encoding:
                return speech.start_tile() or speech.start_encoding()
            return speech.start_encoding() or speech.start_tile()  # the long task goes first
        return None

    def _send(self, work: Work[_State]) -> None:
        state = work.state
        if work.error is not None or state.speech is None:
            return
        state.speech.read(work.is_fed, 1)  # so that a job ends, or rests, with its last sound
        work.output = state.speech.take()
        if work.output and (samples := len(work.output["audio"])):
            duration_s = samples / self._voice.traits.sample_rate
            state.due_s = max(state.due_s, time.monotonic()) + duration_s
            state.has_spoken = True
        if state.speech.is_idle and work.is_fed:
            work.finish()
        else:
            work.is_waiting = state.speech.is_idle
