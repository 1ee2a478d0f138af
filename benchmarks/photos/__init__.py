"""Photographs, decoded and cropped, beside DALI and torchvision."""
