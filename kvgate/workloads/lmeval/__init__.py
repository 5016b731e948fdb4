"""Tasks of lm-evaluation-harness, as a gate."""
