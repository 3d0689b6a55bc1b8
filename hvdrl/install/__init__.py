"""Builds and installs Horovod for the torch that is installed."""
