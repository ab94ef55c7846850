"""What is known of a request when it has ended. It holds nothing that was said or answered."""

import time
from dataclasses import dataclass
from typing import Literal, Self

from stretto.outputs import RequestMetrics
from stretto.server.core.exchange import Exchange, Tokens

Outcome = Literal["ok", "refused", "failed", "cancelled", "hung_up"]

_HUNG_UP = 499  # as nginx logs it
_MOST_CHARACTERS = 200


@dataclass(frozen=True, kw_only=True)
class Summary:
    method: str
    path: str
    route: str
    status: int
    outcome: Outcome
    code: str | None  # these two are an error's. Its message may quote the request.
    param: str | None
    id: str | None
    key: int | None
    client: str | None
    model: str | None
    tokens: Tokens | None
    first: RequestMetrics | None  # of its first prompt
    duration_s: float
    trace_headers: dict[str, str]

    @classmethod
    def of(cls, exchange: Exchange) -> Self:
        request, error = exchange.request, exchange.error
        outcome = _outcome(exchange)
        metrics = exchange.work.metrics() if exchange.work else []
        headers = request.headers
        return cls(
            method=request.method,
            path=request.scope["path"][:_MOST_CHARACTERS],
            route=exchange.route,
            status=_HUNG_UP if outcome == "hung_up" else exchange.status_code or 500,
            outcome=outcome,
            code=error.code if error else None,
            param=error.param if error else None,
            id=exchange.id and exchange.id[:_MOST_CHARACTERS],
            key=exchange.key.number if exchange.key else None,
            client=request.client.host if request.client else None,
            model=exchange.model_name,
            tokens=Tokens.of(metrics) if metrics else None,
            first=next(iter(metrics), None),
            duration_s=time.monotonic() - exchange.arrived_at_s,
            trace_headers={n: headers[n] for n in ("traceparent", "tracestate") if n in headers},
        )


def _outcome(exchange: Exchange) -> Outcome:
    if exchange.is_abandoned:
        return "hung_up"
    if exchange.is_cancelled:
        return "cancelled"
    status = exchange.error.status if exchange.error else exchange.status_code or 500
    if status >= 400:
        return "refused" if status < 500 else "failed"
    return "cancelled" if exchange.work and exchange.work.was_cut_short else "ok"
