"""Decisions on the host: which schedule runs, for how long, and which policy is kept."""
