"""Runs in the controller. Start at ``watchdog``, which polls; ``diagnosis`` and ``policy`` decide, and are pure.

Of ``hangs.worker`` it imports only the function that it asks the workers to run.
"""
