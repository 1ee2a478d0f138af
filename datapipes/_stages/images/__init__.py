"""Stages that decode, crop and normalise images."""
