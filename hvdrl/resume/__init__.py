"""Checkpoints from which a job goes on when it is launched again, and the signals that ask for one."""
