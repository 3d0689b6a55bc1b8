"""One set of files: rank 0 writes to the disk, and each other rank to a layer of its own on top of it.

A spawned child imports this before its script, so nothing here imports torch.
"""
