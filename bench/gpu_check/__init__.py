"""Everything that one GPU can show about kvrelay. docs/gpu.md says how to run it."""
