"""Runs on a node, in a worker or in a Ray task: its folders, and the transfers to and from them.

It does what the controller asks, and decides nothing. Of ``checkpoint/``, it imports only ``format/``.
"""
