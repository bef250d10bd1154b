"""`python -m elastic_agent.runner [-m] SCRIPT [ARG...]`"""

import gc
import sys

if __name__ == "__main__":
    gc.disable()  # Until the script starts. Collecting takes a quarter of the time of importing torch.

    from elastic_agent.runner.script import main
    from elastic_agent.runner.stdio import drop_output_that_does_not_fit

    drop_output_that_does_not_fit()
    sys.exit(main(sys.argv[1:]))
