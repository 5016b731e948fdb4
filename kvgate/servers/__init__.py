"""The lifetime of servers, proof of what they run, and the client that measures them."""

from kvgate.servers.client import Client, RequestError, together
from kvgate.servers.installation import Installation
from kvgate.servers.needs import Needs
from kvgate.servers.replies import Reply
from kvgate.servers.server import Server

__all__ = ["Client", "Installation", "Needs", "Reply", "RequestError", "Server", "together"]
