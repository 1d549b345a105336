"""What scripts/bench runs: kvrelay beside other CPU engines, in speed and in quality."""
