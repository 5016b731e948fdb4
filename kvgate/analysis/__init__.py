"""Verdicts on other tools' files, with no server involved."""
