"""One timeout for every process group, and NCCL settings that reach every worker. Imports without Ray."""
