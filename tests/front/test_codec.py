"""The front's share of the system fingerprint."""

from stretto.config import EngineConfig
from stretto.front.codec import Codec


def test_the_digest_changes_with_what_decides_a_chats_tokens(smollm):
    def digest(**options):
        return Codec.load(smollm, EngineConfig(str(smollm), **options)).digest

    assert digest() == digest(threads=1, quantize="q8")
    changes = [{}, {"chat_template": "{{ messages[0].content }}"}, {"trust_control_tokens": True}]
    assert len({digest(**change) for change in changes}) == len(changes)
