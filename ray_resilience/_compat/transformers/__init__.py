"""The private names of the Trainer, and of the libraries that it drives."""
