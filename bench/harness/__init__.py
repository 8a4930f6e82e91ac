"""What the benchmarks share: peers, timing, tables and targets."""
