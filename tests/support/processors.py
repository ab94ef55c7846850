"""Logits processors for tests, written against the public names alone."""

import math

from stretto.logits import AdapterLogitsProcessor


class Scripted(AdapterLogitsProcessor):
    """Runs the function in `extra_args["function"]` on each request's row."""

    def is_argmax_invariant(self):
        return False

    def new_req_logits_processor(self, params):
        return (params.extra_args or {}).get("function")


class ScriptedLate(AdapterLogitsProcessor):
    """The same for `extra_args["late"]`, as a processor that claims to keep the argmax."""

    def is_argmax_invariant(self):
        return True

    def new_req_logits_processor(self, params):
        return (params.extra_args or {}).get("late")


def ban_by_history(prompt_ids, output_ids, row):
    """Depends on every token so far, so that one that is lost or repeated changes the answer."""
    row[(sum(prompt_ids) + sum(output_ids) + len(output_ids)) % 3 :: 3] = -math.inf
    return row
