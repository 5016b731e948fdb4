"""The lifetime of servers, proof of what they run, and the client that measures them."""
