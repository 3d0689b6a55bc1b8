"""Adapters, their registry, and the reversible patches through which hvdrl acts."""
