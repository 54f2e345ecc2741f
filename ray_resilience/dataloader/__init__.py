"""DataLoader workers that start safely, need no room in ``/dev/shm``, and say why they died.

All of it is a ``multiprocessing_context``, so torch's own code still decides which batch comes when. ``parent/`` runs
in the process that iterates, ``child/`` in the fork server and its workers, and ``ipc/`` in both. It imports no other
feature, and this file imports nothing, since the fork server loads it.
"""
