"""Checks a resume: the steps between the checkpoint and the fault run twice, and must look the same both times.

``worker/`` fingerprints each step and compares, and ``controller`` passes fingerprints on and gives the one verdict.
It may import the infrastructure, and no other feature.
"""
