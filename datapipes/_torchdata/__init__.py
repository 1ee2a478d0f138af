"""The module paths and retired names of torchdata 0.9. Only the public packages import this."""
