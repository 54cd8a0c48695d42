"""The parts of an exported file that are the same for every problem."""
