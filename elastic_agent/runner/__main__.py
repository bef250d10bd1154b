"""`python -m elastic_agent.runner [-m] SCRIPT [ARG...]`"""

import sys

from elastic_agent.runner.script import main

if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
