"""What the script has asked about its place among the ranks. A script that has not asked cannot mean them to differ.

It holds for the process, since a script may ask before its job opens.
"""

number = False
"""Its rank's number, from which it may compute a seed or a file's name."""
shard = False
"""Its share of some work."""
main = False
"""Whether it is rank 0."""
