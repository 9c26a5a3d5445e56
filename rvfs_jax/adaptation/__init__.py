"""Decisions on the host: which schedule and class, at what sizes, for how long, and which policy is kept."""
