"""The only code that touches private names of other libraries. ``tests/contracts/`` pins each of them."""
