"""Select cells, plan them, schedule their items, and evaluate and store what they show."""
