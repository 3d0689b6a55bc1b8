"""Keeps one model on all ranks: gradients, discovery, broadcasts and the replica check."""
