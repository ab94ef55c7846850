"""Makes `python -m stretto` the same as `stretto`."""

from stretto.cli import main

main()
