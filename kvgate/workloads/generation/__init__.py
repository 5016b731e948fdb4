"""Long free-running replies, judged from their text alone."""
