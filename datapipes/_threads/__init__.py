"""Users' code on threads: time-outs, worker info and profiles."""
