"""The scheduler and the cache on a simulated device, which checks every read and write.

In place of keys and values, a position holds a digest of the salt and all tokens up to it. The
"model" picks each token from that digest, so a request's right answer needs no scheduler.
"""

import zlib
from collections import Counter, deque
from typing import NamedTuple

from stretto.backends.state import BLOCK_TOKENS
from stretto.cache.cache import Cache
from stretto.cache.ledger import Ledger
from stretto.engine.budget import TokenBudget
from stretto.engine.plan import Outcome, Plan, Span
from stretto.engine.policies import POLICIES
from stretto.engine.request import Request, TokenScore, Update
from stretto.engine.scheduler import Scheduler
from stretto.engine.sequence import Sequence
from tests.support.requests import Answer, Answers, make_request

_VOCAB_SIZE = 11


class SimulatedStore:
    def __init__(self, block_bytes: int, most_bytes: int) -> None:
        self.block_bytes = block_bytes
        self.capacity = most_bytes // block_bytes
        self.memory: dict[int, list[int | None]] = {}

    def discard(self, block: int) -> None:
        self.memory.pop(block, None)

    def write(self, table: list[int], position: int, digest: int | None) -> None:
        block, offset = divmod(position, BLOCK_TOKENS)
        assert 0 <= table[block] < self.capacity
        self.memory.setdefault(table[block], [None] * BLOCK_TOKENS)[offset] = digest

    def read(self, table: list[int], length: int) -> list[int | None]:
        return [digest for block in table for digest in self.memory.get(block, ())][:length]


def digests(salt: str | None, token_ids: list[int]) -> list[int]:
    digest = zlib.crc32(repr(salt).encode())
    return [digest := zlib.crc32(token.to_bytes(4), digest) for token in token_ids]


def _pick(digest: int, request: Request, choice: int) -> int:
    return (digest + (choice if request.params.temperature else 0)) % _VOCAB_SIZE


def _score(token_id: int, digest: int) -> TokenScore:
    return TokenScore(token_id, -float(digest), 1, [], [])


def right_answer(request: Request, choice: int = 0) -> Answer:
    params, tokens = request.params, list(request.prompt_token_ids)
    answer = Answer(finish_reason="length")
    if params.prompt_logprobs is not None and choice == 0:
        answer.prompt_scores = list(map(_score, tokens[1:], digests(request.cache_salt, tokens)))
    for _ in range(params.max_tokens):
        tokens.append(_pick(digests(request.cache_salt, tokens)[-1], request, choice))
        answer.token_ids.append(tokens[-1])
        if tokens[-1] in params.stop_token_ids:
            answer.finish_reason = "stop"
            break
    return answer


class Launched(NamedTuple):
    plan: Plan
    tables: list[list[list[int]]]  # as they were at launch: by span, then group


class Simulation:
    """A step computes when it lands, the latest moment at which a real device could."""

    def __init__(
        self,
        blocks: int = 64,
        *,
        policy: str = "max-utilization",
        budget: int = 512,
        max_running: int = 16,
        block_bytes: tuple[int, ...] = (1,),
        share_prefixes: bool = True,
    ) -> None:
        self.ledger = Ledger(blocks * sum(block_bytes))
        self.stores = [SimulatedStore(size, self.ledger.budget_bytes) for size in block_bytes]
        self.cache = Cache(self.stores, self.ledger, "model", share_prefixes=share_prefixes)
        self.budget = TokenBudget(budget)
        self.scheduler = Scheduler(self.cache, POLICIES[policy], self.budget, max_running)
        self.roster = self.scheduler.roster
        self.in_flight: deque[Launched] = deque()
        self.requests: dict[str, Request] = {}
        self.answers = Answers()
        self.computed_tokens = 0
        self._most_tokens, self._max_running = budget, max_running

    def add(self, name: str, prompt, **fields) -> Sequence:
        """Returns the request's first choice."""
        self.requests[name] = make_request(name, prompt, **fields)
        self.scheduler.add(self.requests[name])
        return self.roster.find(name)[0]

    def launch(self) -> list[tuple[str, int, int]]:
        """Returns each span's request, start and end."""
        plan = self.scheduler.plan()
        tokens = sum(span.end - span.start for span in plan)
        assert tokens <= self._most_tokens
        assert all(span.start < span.end for span in plan)
        assert not any(span.sequence.flagged or span.sequence.ended for span in plan)
        self.computed_tokens += tokens
        if plan:
            tables = [[list(table) for table in span.sequence.holding.tables] for span in plan]
            self.in_flight.append(Launched(plan, tables))
        self.check()
        return [(span.sequence.request.request_id, span.start, span.end) for span in plan]

    def land(self, failing=()) -> list[Update]:
        """The pick fails for the requests that are named."""
        plan, tables = self.in_flight.popleft()
        outcomes = {}
        for span, span_tables in zip(plan, tables, strict=True):
            outcomes[span.sequence] = self._compute(span, span_tables)
            if span.samples and span.sequence.request.request_id in failing:
                outcomes[span.sequence] = Outcome(error="it failed")
        updates = self.scheduler.land(plan, outcomes)
        self.answers.take(updates)
        self.check()
        return updates

    def step(self) -> list[tuple[str, int, int]]:
        spans = self.launch()
        assert spans, "requests are open, but nothing was planned"
        self.land()
        return spans

    def drain(self, depth: int = 1, most_steps: int = 5000) -> None:
        """Runs until only requests that the user has paused are left."""
        for _ in range(most_steps):
            while len(self.in_flight) < depth and self.launch():
                pass
            if not self.in_flight:
                assert set(self.roster) == self.roster.suspended, "stuck with requests open"
                return
            self.land()
        raise AssertionError("the requests never finish")

    def assert_all_right(self) -> None:
        assert self.answers == {
            (name, choice): right_answer(request, choice)
            for name, request in self.requests.items()
            for choice in range(request.params.n)
        }

    def check(self) -> None:
        self._check_roster()
        self._check_launched()
        self._check_ledger()

    def _compute(self, span: Span, tables: list[list[int]]) -> Outcome:
        sequence, request = span.sequence, span.sequence.request
        own = digests(request.cache_salt, sequence.token_ids[: span.end])
        if len(own) < span.end:  # it ended before the token that this span was to read came
            assert sequence.ended
            own += [None] * (span.end - len(own))
        for store, table in zip(self.stores, tables, strict=True):
            for position in range(span.start, span.end):
                store.write(table, position, own[position])
            assert store.read(table, span.end) == own, "a span read another prefix than its own"
        if sequence.ended:
            return Outcome()
        scores = None
        if (first := sequence.scored) is not None:
            assert first >= span.start, "a position was skipped that had to be scored"
            targets = request.prompt_token_ids[first + 1 : span.end + 1]
            scores = list(map(_score, targets, own[first:]))
        token_id = _pick(own[-1], request, sequence.choice) if span.samples else None
        return Outcome(token_id, prompt_scores=scores)

    def _check_roster(self) -> None:
        roster = self.roster
        steps = Counter(span.sequence for plan, _ in self.in_flight for span in plan)
        assert len(roster.running) <= self._max_running
        assert set(steps) <= set(roster.running)
        assert roster.waiting == sorted(roster.waiting, key=lambda s: s.rank)
        for s in roster.running:
            assert s.in_flight == steps[s]
            assert s.in_flight or not (s.flagged or s.ended)
            assert s.computed <= s.planned <= s.known
        for s in roster:
            if s not in roster.running:
                assert (s in roster.waiting) != (s in roster.suspended)
                assert not any(s.holding.tables)

    def _check_launched(self) -> None:
        for plan, tables in self.in_flight:
            for span, span_tables in zip(plan, tables, strict=True):
                now = span.sequence.holding.tables
                for group, table, held in zip(self.cache.groups, span_tables, now, strict=True):
                    assert held[: len(table)] == table, "a launched step lost a block"
                    for block in table[span.start // BLOCK_TOKENS :]:
                        written = group.pool.blocks[block]
                        assert (written.holders, written.name) == (1, None)

    def _check_ledger(self) -> None:
        ledger, holdings = self.ledger, [s.holding for s in self.roster.running]
        held = resident = 0
        for index, (group, store) in enumerate(zip(self.cache.groups, self.stores, strict=True)):
            holders = Counter(block for holding in holdings for block in holding.tables[index])
            assert holders == {b.id: b.holders for b in group.pool.blocks if b.holders}
            held += len(holders) * store.block_bytes
            resident += len(holders.keys() | store.memory.keys()) * store.block_bytes
        ahead = sum(h.reserved_tokens - h.held_tokens for h in holdings) // BLOCK_TOKENS
        assert ledger.held_bytes == held
        assert ledger.promised_bytes == ahead * sum(store.block_bytes for store in self.stores)
        assert ledger.held_bytes + ledger.idle_bytes == resident <= ledger.budget_bytes
        assert ledger.room_bytes >= 0
