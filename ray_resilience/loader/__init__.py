"""Only the import paths that stored pickles of a protected loader name. The code is in ``dataloader/``."""
