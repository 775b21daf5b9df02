"""The program that runs an `Executor`'s tasks. It imports only the standard library and cloudpickle.

The `Executor` sends this package and cloudpickle to each worker. So the worker's Python needs nothing installed,
and both ends always have the same version.
"""
