"""Stages that divide a stream among ranks and workers, or end it on all together."""
