"""Gives each rank its own data: shards, loaders and random streams."""
