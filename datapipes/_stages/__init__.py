"""The built-in stages that read other pipes."""
