"""What scripts/bench runs: kvrelay beside llama.cpp and its forks, in speed and in quality."""
