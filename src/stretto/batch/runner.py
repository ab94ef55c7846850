"""Answers the lines that a job has left, with enough of them open to keep the model busy."""

import asyncio
import signal
from collections import deque
from collections.abc import Callable, Iterable

from starlette.types import ASGIApp

from stretto.batch.caller import Reply, post
from stretto.batch.job import Job
from stretto.batch.lines import Call, Fault, Line
from stretto.batch.results import Result
from stretto.errors import EngineError
from stretto.front.threads import new_threads
from stretto.server.app import build_app
from stretto.server.core.service import Service
from stretto.server.lineup import Lineup
from stretto.server.options import ServerOptions
from stretto.server.served.catalogue import Catalogue
from stretto.startup import Fleet

_MOST_OPEN_BYTES = 64 * 2**20  # of bodies, before one more is read
_RETRY_S = 0.1


def run_job(job: Job, fleet: Fleet, report: Callable[[], None]) -> None:
    """`report` is called after each result. Ctrl-C and SIGTERM raise `KeyboardInterrupt`."""
    try:
        asyncio.run(_run(job, fleet, report))
    except asyncio.CancelledError:
        raise KeyboardInterrupt from None


async def _run(job: Job, fleet: Fleet, report: Callable[[], None]) -> None:
    task = asyncio.current_task()
    assert task is not None
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, task.cancel)

    def record(result: Result) -> None:
        job.record(result)
        report()

    # As many wait as run, so that a row never stands empty while the next request is tokenised.
    app = await application(job.lineup, fleet, batches=2)
    await answer_lines(job.lines(), record, app, 2 * job.lineup.config.max_num_seqs)


async def application(lineup: Lineup, fleet: Fleet, batches: int) -> ASGIApp:
    """The server, on the running loop, with room for this many times `max_num_seqs`."""
    asyncio.get_running_loop().set_default_executor(new_threads())
    fleet.attach()
    options = ServerOptions(max_queue=(batches - 1) * lineup.config.max_num_seqs)
    return build_app(Service(Catalogue(lineup, fleet, options), options))


async def answer_lines(
    lines: Iterable[Line | None], record: Callable[[Result], None], app: ASGIApp, most_open: int
) -> None:
    calls: dict[asyncio.Task[Reply], Call] = {}
    ended: asyncio.Queue[asyncio.Task[Reply]] = asyncio.Queue()
    turned_away: deque[Call] = deque()  # when the open requests' pixels left no room
    room, open_bytes = most_open, 0

    def start(call: Call) -> None:
        task = asyncio.create_task(post(app, call.url, call.body))
        task.add_done_callback(ended.put_nowait)
        calls[task] = call

    async def take_one() -> None:
        nonlocal room, open_bytes
        task = await ended.get()
        call, reply = calls.pop(task), task.result()
        if reply.status == 503 and (error := reply.error):
            raise EngineError(
                f"{error['message']} The results so far are kept: run the command again."
            )
        if reply.status == 429:
            turned_away.append(call)
            room = max(len(calls), 1)
            await asyncio.sleep(0 if calls else _RETRY_S)  # the room is another caller's
        else:
            room, open_bytes = min(room + 1, most_open), open_bytes - len(call.body)
            record(Result.of_reply(call, reply))
        while turned_away and len(calls) < room:
            start(turned_away.popleft())

    try:
        for line in lines:
            await asyncio.sleep(0)  # a long stretch of lines may need no answer
            if line is None:
                continue
            if isinstance(line, Fault):
                record(Result.of_fault(line))
            else:
                start(line)
                open_bytes += len(line.body)
            while not ended.empty() or len(calls) >= room or open_bytes >= _MOST_OPEN_BYTES:
                await take_one()
        while calls:
            await take_one()
    finally:
        for task in calls:
            task.cancel()
        await asyncio.gather(*calls, return_exceptions=True)
