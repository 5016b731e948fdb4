"""Goodput and the slowest requests, under seeded arrivals."""
