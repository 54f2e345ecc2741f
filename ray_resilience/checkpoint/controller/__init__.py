"""What the controller decides: which saves are whole, and which to upload, keep and restore."""
