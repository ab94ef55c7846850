"""Adds what is new in the public surface to its record. It refuses to record a break."""

import sys

from tests.surface import listing, record

present = listing.present()
if found := record.breaks(record.read(), present):
    sys.exit("\n".join(found))
record.write(present)
