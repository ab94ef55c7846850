"""Retries what the hub's client does not, and explains in one sentence what still fails."""

import errno
import itertools
import json
import logging
import os
import re
import time
from collections.abc import Callable, Collection
from typing import Any, TypeVar

from stretto.errors import ModelError

logger = logging.getLogger("stretto")

_T = TypeVar("_T")
SERVER_FAULTS = (500, 502, 503, 504)
BUSY = (408, 429)
_RETRIES = 3
_LONGEST_WAIT_S = 30
# By name, since releases of the client differ in their HTTP library. A hub that cannot be reached
# at all is not retried, so that a machine with no network goes on to its cache at once.
DROPPED = ("RemoteProtocolError", "ReadError")


def ask_hub(
    call: Callable[[], _T], model: str, revision: str | None, passing: Collection[int | str]
) -> _T:
    """`passing` has the statuses, and the names of the errors, that are worth another try."""
    retries = itertools.count()
    while True:
        try:
            return call()
        except Exception as error:  # its HTTP and Xet libraries raise types of their own
            retry, asked_s = next(retries), _asked_wait_s(error)
            wait_s = 2**retry if asked_s is None else asked_s
            kind = _status(error) or type(error).__name__
            if kind not in passing or retry == _RETRIES or wait_s > _LONGEST_WAIT_S:
                raise ModelError(_explain(error, model, revision)) from error
            logger.warning("The hub failed on %s (%s). Trying again in %d s.", model, kind, wait_s)
            time.sleep(wait_s)


def _status(error: BaseException) -> int | None:
    return getattr(getattr(error, "response", None), "status_code", None)


def _asked_wait_s(error: BaseException) -> int | None:
    """The hub gives the end of a spent quota in `RateLimit`, and proxies give `Retry-After`."""
    headers: Any = getattr(getattr(error, "response", None), "headers", {})
    spent = re.search(r"\br\s*=\s*0\s*;\s*t\s*=\s*(\d{1,9})", headers.get("RateLimit", ""))
    found = spent or re.fullmatch(r"(\d{1,9})", headers.get("Retry-After", ""))
    return int(found[1]) if found else None


def _explain(error: BaseException, model: str, revision: str | None) -> str:
    from huggingface_hub import constants, errors

    hub = constants.ENDPOINT
    if isinstance(error, errors.LocalEntryNotFoundError):  # it wraps most of a download's failures
        error = error.__cause__ or error
    if isinstance(error, errors.HfHubHTTPError):
        return _explain_reply(error, model, revision, hub)
    if isinstance(error, errors.HFValidationError):
        return _not_found(model, hub)
    if constants.HF_HUB_OFFLINE:
        name = "HF_HUB_OFFLINE" if os.environ.get("HF_HUB_OFFLINE") else "TRANSFORMERS_OFFLINE"
        return f"{model} is not fully cached and {name} is set: unset it to download."
    if fault := _disk_fault(error):
        return (
            f"{model} cannot be saved in {constants.HF_HUB_CACHE} ({fault}): "
            "see that it has room and may be written, or set HF_HUB_CACHE to another folder."
        )
    if isinstance(error, errors.FileMetadataError | json.JSONDecodeError):
        return (
            f"{model} is not fully cached and {hub} does not answer as a hub does: check "
            "HF_ENDPOINT and any proxy, or name a local folder."
        )
    cause = str(error).partition("\n")[0] or type(error).__name__
    return (
        f"{model} is not fully cached and {hub} cannot be reached ({cause:.120}): "
        "check the connection and any proxy, and try again, or name a local folder."
    )


def _explain_reply(error: Any, model: str, revision: str | None, hub: str) -> str:
    from huggingface_hub import errors

    status, said = _status(error), str(error.server_message or "").partition("\n")[0].rstrip(".")
    if isinstance(error, errors.GatedRepoError):
        return (
            f"{model} is gated: accept its terms at {hub}/{model}, then run `hf auth login` "
            "or set HF_TOKEN."
        )
    if isinstance(error, errors.RevisionNotFoundError):
        return f"{model} has no revision {revision!r}: name one of its branches, tags or commits."
    if isinstance(error, errors.DisabledRepoError):
        return f"{model} has been disabled on {hub}: use another copy of the model."
    if isinstance(error, errors.EntryNotFoundError):
        return f"For {model}, {hub} lists a file that it does not have: use another --revision."
    if status == 401 and said.startswith("Invalid credentials"):
        return (
            f"{model} cannot be downloaded, since {hub} does not accept your token: correct "
            "HF_TOKEN, or run `hf auth login`."
        )
    if status in (401, 404) or isinstance(error, errors.RepositoryNotFoundError):
        return _not_found(model, hub)
    wait_s = _asked_wait_s(error)
    later = f"try again in {wait_s} s" if wait_s else "try again later"
    outcome, remedy = {
        403: ("refused it", "check your token's permissions, and any proxy"),
        429: ("is limiting your requests", f"{later}, or log in with `hf auth login`"),
    }.get(status or 0, ("failed", f"{later}, or name a local folder"))
    cause = f"HTTP {status}: {said:.160}" if said else f"HTTP {status}"
    return f"{model} is not fully cached and {hub} {outcome} ({cause}): {remedy}."


def _not_found(model: str, hub: str) -> str:
    return (
        f"{model} is neither a folder here nor a model that {hub} will serve: check the "
        "spelling, or run `hf auth login` if it is private."
    )


def _disk_fault(error: BaseException) -> str | None:
    if isinstance(error, OSError) and error.errno and not isinstance(error, ConnectionError):
        return error.strerror
    full = os.strerror(errno.ENOSPC)
    return full if full in str(error) else None  # Xet writes files itself, and gives only the text
