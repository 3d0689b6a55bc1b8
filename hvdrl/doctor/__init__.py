"""`hvdrl doctor`: whether this machine can run a job, and what to do if not."""
