"""From a red gate to its cause. `search.py` has the order of the steps."""
