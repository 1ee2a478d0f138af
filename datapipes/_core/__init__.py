"""What every stage is built from: base classes, traits, cursors, indexes and the read context."""
