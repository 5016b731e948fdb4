"""A user's own file of prompts and answers, as a gate."""
