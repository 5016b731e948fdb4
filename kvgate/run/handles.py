"""What the `kv_cell`, `kv_server` and `kv_servers` fixtures give a test."""

from collections.abc import Callable
from typing import TYPE_CHECKING

from kvgate.core import Attestation, CellResult
from kvgate.run.measurement import Measurement
from kvgate.servers import Server

if TYPE_CHECKING:
    from openai import OpenAI


class Cell:
    """One workload on one arm."""

    def __init__(self, measurement: Measurement) -> None:
        self._measurement = measurement
        self.name = measurement.spec.workload.name
        self.arm = measurement.spec.arm.name

    def measure(self) -> CellResult:
        """Start the servers that it needs, and measure until the verdict is settled."""
        return self._measurement.measure()


class ArmServer:
    """One arm's launched and attested server. If it has had to stop, using it starts it again."""

    def __init__(self, arm: str, lease: Callable[[str], Server]) -> None:
        self.arm = arm
        self._lease = lease

    def __repr__(self) -> str:
        return f"<the server for {self.arm}>"

    @property
    def url(self) -> str:
        """The root, without `/v1`."""
        return self._lease(self.arm).endpoint.url

    @property
    def model(self) -> str:
        """The name that requests must use."""
        return self._lease(self.arm).endpoint.model

    @property
    def attestation(self) -> Attestation:
        return self._lease(self.arm).attestation.model_copy(deep=True)

    def openai(self) -> "OpenAI":
        """Return a client with the arm's key and time-out. It never retries, which hides faults."""
        import openai

        server = self._lease(self.arm)
        return openai.OpenAI(
            base_url=f"{server.endpoint.url}/v1",
            api_key=server.endpoint.key or "none",
            timeout=server.arm.request_timeout,
            max_retries=0,
            http_client=openai.DefaultHttpxClient(trust_env=not server.endpoint.is_loopback),
        )


class ServerPool:
    """The run's servers. Unless the profile says `together`, starting one stops the others."""

    def __init__(self, arms: list[str], lease: Callable[[str], Server]) -> None:
        self.arms = arms
        """The names of the selected arms."""
        self._lease = lease

    def lease(self, arm: str) -> ArmServer:
        """Start the server of a selected arm or of a reference, unless it is running."""
        self._lease(arm)
        return ArmServer(arm, self._lease)
