import json
import re
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import urlsplit

import httpx2


@dataclass(frozen=True)
class Endpoint:
    """Where a server listens, and the plain GET requests that ask it about itself."""

    url: str
    model: str
    """The name that requests must use."""
    key: str | None = field(default=None, repr=False)

    @property
    def is_loopback(self) -> bool:
        host = urlsplit(self.url).hostname or ""
        return re.fullmatch(r"localhost|::1|127(\.\d+){3}", host) is not None

    def get(self, route: str, timeout: float = 10) -> tuple[int, str]:
        """Return the status and the body, or 0 and the cause if no reply came."""
        try:
            response = httpx2.get(
                self.url + route,
                headers={"Authorization": f"Bearer {self.key}"} if self.key else {},
                timeout=timeout,
                trust_env=not self.is_loopback,
                verify=self.url.startswith("https"),  # loading certificates is slow
            )
        except (httpx2.HTTPError, httpx2.InvalidURL) as error:
            return 0, str(error) or type(error).__name__
        return response.status_code, response.text

    def get_json(self, route: str) -> dict[str, Any]:
        """Return a route's JSON object, or an empty one if the server has none."""
        status, text = self.get(route)
        return json_object(text) if status == 200 else {}

    def models(self) -> dict[str, dict[str, Any]]:
        listed = self.get_json("/v1/models").get("data")
        cards = listed if isinstance(listed, list) else []
        return {str(card["id"]): card for card in cards if isinstance(card, dict) and "id" in card}


def json_object(text: str) -> dict[str, Any]:
    try:
        data = json.loads(text)
    except ValueError:
        return {}
    return data if isinstance(data, dict) else {}
