"""Plant each fault in the embedded engine, and see what the gates make of it."""
