"""What a script can call. `hvdrl` exports each of these names."""
