"""Shortens the time from a fault to the next step.

``worker/`` records what an attempt imports. ``spare/`` repeats those imports in idle Ray worker processes, which Ray
then gives to the next attempt. ``controller/`` keeps enough spares started, and notices a failure at once. It may
import the infrastructure, and no other feature.
"""
