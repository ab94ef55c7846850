"""A logits processor that lets answers begin, and then all but stops them while a file exists."""

import time
from pathlib import Path

from stretto.logits import AdapterLogitsProcessor

BRAKE = f"{__name__}:Brake"


class Brake(AdapterLogitsProcessor):
    def is_argmax_invariant(self):
        return False

    def new_req_logits_processor(self, params):
        def slow_down(output_ids, row):
            if output_ids and Path(params.extra_args["while_exists"]).exists():
                time.sleep(0.02)
            return row

        return slow_down
