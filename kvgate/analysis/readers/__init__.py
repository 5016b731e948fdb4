"""Readers for the result files that people already have, as they save them."""
