"""Everything that hvdrl's core changes in a process, one module per target.

A patch here only turns a library's call into a call on one of the job's parts. All go on the job's one stack.
"""
