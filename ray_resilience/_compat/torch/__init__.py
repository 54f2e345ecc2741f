"""torch's private names."""
