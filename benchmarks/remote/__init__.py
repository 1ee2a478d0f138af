"""A first epoch from an object store, beside the same files on disk and beside other loaders."""
