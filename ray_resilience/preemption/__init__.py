"""Tells all ranks of a preemption at the same call, with no barrier until there is one to tell of.

Each rank counts its calls, in ``worker``. On a notice, ``controller`` has every rank report its count and pause at its
next call. It then names the call after the highest count, which no rank can have passed. Imports no other feature.
"""
