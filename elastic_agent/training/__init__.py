"""The training API: `init()`, the step loop, and the session that ties the loop to the driver."""
