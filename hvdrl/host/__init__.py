"""This machine: its GPUs, cores and processes, and this process's place in the launch."""
