"""Work whose next requests depend on the answers to its last ones, such as a long recording."""

from collections.abc import Generator

from stretto.front.open_request import OpenRequest

# An engine runs each round's requests to their end before it asks for the next round, and closes
# the generator if the work is cancelled. An empty round only gives it the chance to.
Rounds = Generator[list[OpenRequest], None, None]
