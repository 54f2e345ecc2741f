"""DataLoader workers that start safely, need no room in ``/dev/shm``, and say why they died.

All of it is a ``multiprocessing_context``, so torch's own code still decides which batch comes when.
"""
