"""Starts a worker: `python -m elastic_agent.runner [-m] SCRIPT [ARG...]`."""

import gc
import sys

if __name__ == "__main__":
    gc.disable()  # Collecting would take a quarter of the time of importing torch. `main` turns it on again.

    from elastic_agent.runner.script import main
    from elastic_agent.runner.stdio import drop_output_that_does_not_fit

    drop_output_that_does_not_fit()
    sys.exit(main(sys.argv[1:]))
