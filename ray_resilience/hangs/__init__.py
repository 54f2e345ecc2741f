"""Names the rank that the others wait for, and ends a deadlock that can be proved."""
