"""Ray's private names. ``client`` and ``snapshot`` do not import Ray, since loader workers and the CLI use them."""
