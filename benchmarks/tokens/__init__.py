"""Language-model workloads: `python -m benchmarks.tokens`. docs/performance.md has the method."""
