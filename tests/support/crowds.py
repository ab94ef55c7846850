"""Varied requests, and the answer of each when it runs alone, cold, whole and on one thread."""

from dataclasses import dataclass, replace
from pathlib import Path

from tests.support.guessers import ScriptedGuesser
from tests.support.models import encoder_input, random_tokens
from tests.support.processors import Scripted, ban_by_history
from tests.support.requests import Answer, Answers, make_request
from tests.support.speech import RULES, random_window
from tests.support.stages import cache_of, open_stage, run
from tests.support.vision import Picture, vision_prompt

LONGEST = 304  # tokens, prompt and answer together
# Where a long prompt has pictures. They straddle blocks and segments, and the first comes again.
_ALBUM = {3: Picture(0, (4, 6)), 34: Picture(1, (7, 3)), 110: Picture(2), 170: Picture(0, (4, 6))}


def crowd(text, source, adapters):
    """Prompts share prefixes, end on both sides of block and tile edges, and cross them.

    So do the parts of `source` that an encoder reads. Two adapters and none are mixed.
    """
    inputs = {"one token": source[:1], "past 128": source[:16], "only scored": source[:33]}
    inputs |= {"past 256": source[:30], "processed": source[7:140], "constrained": source}
    users = [("one block", "past 128", "only scored"), ("choices", "past 256", "biased")]
    adapter_of = {name: a for a, names in zip(adapters, users, strict=False) for name in names}

    def request(name, start, end, **fields):
        fields |= {"encoder_token_ids": inputs.get(name, source[:83])}
        fields |= {"adapter": adapter_of.get(name)}
        return make_request(name, text[start:end], **{"logprobs": 3, "max_tokens": 24} | fields)

    warm = {"temperature": 1.3, "seed": 7}
    penalties = {"repetition_penalty": 1.4, "frequency_penalty": 0.6, "presence_penalty": -0.9}
    few = text[:4]
    return [
        request("one token", 0, 1, max_tokens=70, **warm),
        request("one block", 0, 16, max_tokens=60, **penalties),
        request("choices", 0, 33, n=3, top_k=20, top_p=0.9, max_tokens=40, **warm),
        request("past 128", 5, 125, min_p=0.05, **penalties, **warm),
        request("scored", 0, 131, prompt_logprobs=2, priority=1),
        request("past 256", 0, 250, top_p=0.5, priority=-1, **warm),
        request("only scored", 3, 273, prompt_logprobs=0, max_tokens=0),
        request("processed", 40, 57, extra_args={"function": ban_by_history}, **warm),
        request("biased", 9, 30, logit_bias={text[9]: 4.0}, logprobs=None, cache_salt="salt"),
        request(
            "constrained",
            0,
            64,
            allowed_token_ids=few,
            bad_word_ids=[few[:2], [few[1]] * 2],
            stop_token_ids=few[3:],
            min_tokens=14,
            **warm,
        ),
    ]


def with_pictures(request, folder):
    """They take the place of tokens. Requests that score have the same text and another picture."""
    text, parts, end = request.prompt_token_ids, [], 0
    album = _ALBUM | ({34: Picture(9, (7, 3))} if request.params.prompt_logprobs else {})
    for start, picture in album.items():
        stop = start + len(vision_prompt(folder, [picture]).token_ids)
        if stop < len(text):
            parts, end = [*parts, text[end:start], picture], stop
    if not parts:
        return request
    token_ids, media, axes = vision_prompt(folder, [*parts, text[end:]])
    return replace(request, prompt_token_ids=token_ids, media=media, axes=axes)


def with_sound(request):
    """Those that had the same text to encode have the same sound."""
    timestamps = RULES if request.request_id in ("one block", "past 256") else None
    window = random_window(len(request.encoder_token_ids))
    return replace(request, encoder_token_ids=[], media=[window], timestamps=timestamps)


@dataclass
class Subject:
    folder: Path
    options: dict
    requests: list

    def __post_init__(self):
        stage, self.alone = self.stage(enable_prefix_caching=False, max_num_seqs=1), Answers()
        for request in self.requests:  # the salt keeps it from another's encoding
            self.alone.update(run(stage, [replace(request, cache_salt=request.request_id)]))
        sources = {request.adapter for request in self.requests} - {None}
        self._adapter_bytes = max((stage._adapters.find(s).nbytes for s in sources), default=0)

    def tight_stage(self, **options):
        """Its cache holds the longest sequence beside one adapter, and no more."""
        nbytes = cache_of(self.stage(**options)).bytes_for(self.options["max_model_len"])
        return self.stage(cache_memory=nbytes + self._adapter_bytes, **options)

    def stage(self, script=None, **options):
        """`script` is that of a `ScriptedGuesser`."""
        stage = open_stage(self.folder, logits_processors=[Scripted], **self.options | options)
        if script:
            stage._scheduler.drafts.guesser = self.guesser(script)
        return stage

    def guesser(self, script):
        return ScriptedGuesser(self._right_tokens, script)

    def _right_tokens(self, sequence):
        return self.alone.get((sequence.request.request_id, sequence.choice), Answer()).token_ids

    def check(self, stage, **how):
        answers = run(stage, self.requests, **how)
        answers = {key: answers[key] for key in answers if not key[0].startswith("intruder")}
        assert answers.keys() == self.alone.keys()
        for key, answer in answers.items():
            assert answer == self.alone[key], key
        return answers


def crowd_on(folder, family, adapters, **options) -> Subject:
    requests = crowd(random_tokens(LONGEST), encoder_input(folder, 190), adapters)
    if family == "whisper":
        requests = [with_sound(each) for each in requests]
    elif family.endswith("with pictures"):
        requests = [with_pictures(each, folder) for each in requests]
    return Subject(folder, options | {"max_model_len": LONGEST}, requests)
