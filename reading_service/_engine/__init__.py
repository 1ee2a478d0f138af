"""Runs a plan. Ordering, restarts and time-outs are written here, once for every kind of worker."""
