"""Stages that keep items for later passes."""
