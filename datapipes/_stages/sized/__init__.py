"""Planning from the sizes of samples, before any is loaded."""
