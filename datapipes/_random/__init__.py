"""Seeds, orders and the global random generators. Saved states depend on their values."""
