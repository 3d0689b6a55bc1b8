"""Opens a job, wires its parts together, and ends it."""
