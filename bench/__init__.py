"""Times rlme beside TRL, and beside the machine's own limit. `make bench` runs it."""
