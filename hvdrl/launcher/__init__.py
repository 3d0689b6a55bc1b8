"""`hvdrl run`: starts the ranks, and runs an unedited script in each."""
