"""What Whisper's timestamp tokens must keep to."""

from dataclasses import dataclass


@dataclass(frozen=True)
class TimestampRules:
    first_id: int  # of the token for 0.00 s; all later ids are timestamps
