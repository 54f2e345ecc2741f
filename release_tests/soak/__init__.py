"""The parts of the soak: a job that says what it is doing, the faults that strike it, and what must not be left."""
