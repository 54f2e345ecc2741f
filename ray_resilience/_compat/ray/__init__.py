"""Ray's private names."""
