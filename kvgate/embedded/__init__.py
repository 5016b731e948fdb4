"""The built-in engine. Importing this package loads no torch; most of its modules do."""
