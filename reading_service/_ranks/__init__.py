"""Keeps the ranks of a distributed job in agreement and in step."""
