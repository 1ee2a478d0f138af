"""The machinery under the stages: base classes, the graph, positions and seeds. Private to this project."""
