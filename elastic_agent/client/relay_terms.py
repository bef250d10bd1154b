"""The metadata keys and the output format that a client and its relay job agree on."""

NAME_KEY = "elastic-train.name"
TASK_KEY = "elastic-train.task"
REACHED_KEY = "elastic-train.reached"  # Once the relay has set this, the job may have a driver.
STATUS_KEY = "elastic-train.status"
REFUSAL_KEY = "elastic-train.refusal"

ANSWER_PREFIX = "answer "  # Marks the lines of a relay's output that hold its answer, in base64.
MOST_RELAYED_BYTES = 256 * 2**20
