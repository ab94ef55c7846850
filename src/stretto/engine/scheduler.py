"""Plans each step under one token budget, and books its results. It touches no array."""

from itertools import count

from stretto.cache.adapters import CachedAdapter
from stretto.cache.cache import Cache
from stretto.engine.admission import Admission, urgency
from stretto.engine.budget import TokenBudget
from stretto.engine.plan import Outcome, Outcomes, Plan, Span
from stretto.engine.policies import Policy
from stretto.engine.request import Request, Update
from stretto.engine.roster import Roster
from stretto.engine.sequence import Sequence
from stretto.engine.speculation.drafts import Drafts, Guesser
from stretto.outputs import FinishReason, RequestStatus
from stretto.sampling.guide import CompiledGrammar

_NOTHING = Outcome()
_PREFILL, _DECODE, _PAUSED = RequestStatus.PREFILL, RequestStatus.DECODE, RequestStatus.PAUSED


class Scheduler:
    """A plan may be made while another is in flight. Plans land in the order they were made."""

    def __init__(
        self,
        cache: Cache,
        policy: Policy,
        budget: TokenBudget,
        max_running: int,
        guesser: Guesser | None = None,
    ) -> None:
        self.roster = Roster(cache)
        self.drafts = Drafts(cache, guesser)
        self.roster.on_release.append(self.drafts.release)
        self._cache = cache
        self._budget = budget
        # With no more sequences than tokens, streams cannot keep an urgent request out of a step.
        self._admission = Admission(
            self.roster, cache, policy, min(max_running, budget.most_tokens)
        )
        self._arrivals = count()
        self._encoder_ran = False  # in the last plan, so that it is other prompts' turn

    def add(
        self,
        request: Request,
        adapter: CachedAdapter | None = None,
        grammar: CompiledGrammar | None = None,
    ) -> None:
        for choice in range(request.params.n):
            arrival = next(self._arrivals)
            self.roster.add(Sequence(request, choice, arrival, self._cache, adapter, grammar))

    def pause(self, request_id: str) -> None:
        for sequence in self.roster.find(request_id):
            self.roster.suspend(sequence)

    def resume(self, request_id: str) -> None:
        for sequence in self.roster.find(request_id):
            self.roster.resume(sequence)

    def abort(self, request_id: str, choice: int | None = None) -> None:
        for sequence in self.roster.find(request_id):
            if choice in (None, sequence.choice):
                self.roster.end(sequence, RequestStatus.CANCELLED)

    def plan(self) -> Plan:
        """Puts the next step's sequences in flight. An empty plan needs no landing."""
        running, admission = self.roster.running, self._admission
        # Making room for one may pause a later one.
        stalled = [
            s for s in running.copy() if s.status is not _PAUSED and not admission.make_room(s)
        ]
        lent = admission.admit(self._tokens()) if self.roster.waiting and not stalled else {}
        budget = self._tokens()  # a prompt that has just started may be deep in a cached prefix
        plan: Plan = []

        def turn(s: Sequence) -> tuple[bool, int, bool]:
            gives_way = self._encoder_ran and bool(s.holding.pieces)
            return s.status is not _DECODE, urgency(s, lent), gives_way

        first_in_encoder = None
        for sequence in sorted(running, key=turn):
            tokens = min(sequence.gap, budget)
            if tokens <= 0 or sequence in stalled or not sequence.is_ready:
                continue
            pieces, end, work = sequence.reach(tokens)
            if pieces and first_in_encoder is None:
                first_in_encoder = sequence
            # What cannot be cut may pass the budget, but only beside streams alone.
            if work <= budget or all(s.end == s.start + 1 and not s.pieces for s in plan):
                plan.append(self._put_in_flight(sequence, pieces, end))
                budget -= work
        # Small pieces that slip past a large one must not use up the encoder's turn.
        self._encoder_ran = any(span.sequence is first_in_encoder for span in plan)
        self.drafts.add_to(plan, budget)
        return plan

    def land(self, plan: Plan, outcomes: Outcomes) -> list[Update]:
        updates = []
        for span in plan:
            sequence = span.sequence
            # What was computed for a sequence that ended in the meantime is discarded.
            if not sequence.ended and (
                update := self._book(span, outcomes.get(sequence, _NOTHING))
            ):
                updates.append(update)
            sequence.leave_step()
            self.roster.settle(sequence)
        return updates

    def _tokens(self) -> int:
        streams, depth = [], 0
        for sequence in self.roster.running:
            if sequence.status is _DECODE:
                streams.append(sequence.holding.planned)
            else:
                depth = max(depth, sequence.holding.planned)
        return self._budget.tokens(streams, depth)

    def _put_in_flight(self, sequence: Sequence, piece_count: int, end: int) -> Span:
        start, holding = sequence.planned, sequence.holding
        pieces = tuple(holding.pieces.popleft() for _ in range(piece_count)) if piece_count else ()
        self._cache.grow(holding, end)
        samples = end == sequence.known and sequence.max_tokens > 0
        if sequence.status is _PREFILL:
            encoded = sequence.cross_tokens if pieces and not holding.pieces else 0
            sequence.prefill_tokens += end - start + encoded
        if samples:
            sequence.known += 1
            sequence.status = _DECODE
        sequence.in_flight += 1
        return Span(sequence, start, end, samples, pieces)

    def _book(self, span: Span, outcome: Outcome) -> Update | None:
        sequence = span.sequence
        if outcome.error is not None:
            self.roster.end(sequence, RequestStatus.FAILED)
            return _report(sequence, Outcome(error=outcome.error, refused=outcome.refused), "error")
        end = self.drafts.keep_accepted(span, outcome.token_ids)
        self._cache.publish(sequence.holding, end, span.pieces)
        if outcome.prompt_scores and sequence.prompt_scores is not None:
            sequence.prompt_scores += outcome.prompt_scores
        if outcome.token_ids:
            reason = sequence.append(outcome.token_ids[-1])
        elif span.end == sequence.final_length:
            reason = "length"  # it asked for no tokens
        else:
            return None if sequence.announced else _report(sequence, outcome, None)
        if reason is not None:
            self.roster.end(sequence, RequestStatus.COMPLETED)
        return _report(sequence, outcome, reason)


def _report(sequence: Sequence, outcome: Outcome, reason: FinishReason | None) -> Update:
    prompt_scores, sequence.announced = None, True
    if outcome.token_ids or reason == "length":
        prompt_scores, sequence.prompt_scores = sequence.prompt_scores, None
    assert sequence.started_at_s is not None
    return Update(
        sequence.request.request_id,
        sequence.choice,
        list(outcome.token_ids),
        outcome.scores,
        prompt_scores,
        reason,
        outcome.error,
        sequence.started_at_s,
        sequence.prefill_tokens,
        sequence.cached_tokens,
        sequence.pauses,
        sequence.draft_tokens,
        sequence.accepted_tokens,
        outcome.refused,
    )
