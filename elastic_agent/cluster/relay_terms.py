"""What a client and its relay job agree on."""

NAME_KEY = "elastic-train.name"
TASK_KEY = "elastic-train.task"
STATUS_KEY = "elastic-train.status"
REFUSAL_KEY = "elastic-train.refusal"

ARCHIVE_PREFIX = "archive "
MOST_RELAYED_BYTES = 256 * 2**20
