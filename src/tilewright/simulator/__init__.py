"""Runs Thread IR with NumPy, so that GPU kernels can be tested without a GPU.

Each subgroup is a coroutine over its lanes. Memory starts poisoned, asynchronous work completes as late as is legal,
and races, deadlocks and stray accesses are errors. What each instruction does is written here from its vendor's
manual, and shares nothing with the target records or the layouts, so that a misreading on one side shows as a wrong
result.
"""
