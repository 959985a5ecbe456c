"""Speed, sensitivity and memory, measured against the direct sum. `docs/performance.md` gives the method."""
