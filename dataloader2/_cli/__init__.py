"""The command line. It uses only the public interface, and each command is a module with a `run`."""
