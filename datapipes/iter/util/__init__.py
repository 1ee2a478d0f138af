"""Stages that work with other processes, under the module names that torchdata gave them."""
