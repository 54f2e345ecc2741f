"""One timeout for every process group, and NCCL settings that reach every worker.

The driver checks the settings, and each worker applies them. Imports no other feature, and imports without Ray.
"""
