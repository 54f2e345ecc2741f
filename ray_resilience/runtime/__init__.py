"""Wires the guards into Ray Train: a backend, one controller callback and the workers' set-up."""
