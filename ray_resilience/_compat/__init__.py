"""The only code that touches private names of other libraries, or tests their versions. Any process uses it.

``tests/contracts/`` pins each of those names. Of this package it imports only ``errors``, ``log`` and ``threads``.
"""
