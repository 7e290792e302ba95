"""A server's HTTP side: its client, its model's name and its metrics."""

from collections.abc import Callable, Mapping
from typing import Any

import httpx
from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.samples import Sample


def api_key_of(flags: Mapping[str, Any], env: Mapping[str, str]) -> str:
    keys = flags.get("api-key") or env.get("VLLM_API_KEY", "")
    return str(keys[0] if isinstance(keys, list) else keys)


class Endpoint:
    def __init__(self, url: str, api_key: str, model_name: str) -> None:
        self.url, self.api_key, self.model_name = url, api_key, model_name
        self.client = httpx.AsyncClient(
            base_url=url,
            headers={"Authorization": f"Bearer {api_key}"} if api_key else {},
            timeout=None,  # the watchdog judges slowness
            # A connection that is kept can be closed by the server just as we reuse it.
            limits=httpx.Limits(max_connections=None, max_keepalive_connections=0),
            trust_env=False,
        )

    async def find_model(self) -> bool:
        """False while the server does not answer."""
        try:
            response = (await self.client.get("/v1/models")).raise_for_status()
        except httpx.HTTPError:
            return False
        self.model_name = response.json()["data"][0]["id"]
        return True

    async def _samples(self, start: str) -> list[Sample]:
        try:
            text = (await self.client.get("/metrics")).raise_for_status().text
        except httpx.HTTPError:
            return []  # not measured; the watchdog says so if the server is down
        lines = "".join(line + "\n" for line in text.splitlines() if line.startswith(start))
        return [sample for family in text_string_to_metric_families(lines) for sample in family.samples]

    async def cache_settings(self) -> list[dict[str, str]]:
        """The cache settings of each engine."""
        return [sample.labels for sample in await self._samples("vllm:cache_config_info")]

    async def counters(self, start: str = "vllm:") -> Callable[..., int | None]:
        """Looks a counter up by its name and labels, and sums it over the engines. None if there is none."""
        samples = await self._samples(start)

        def count(name: str, **labels: str) -> int | None:
            found = [
                one.value for one in samples if one.name == name and labels.items() <= one.labels.items()
            ]
            return int(sum(found)) if found else None

        return count

    async def counter(self, name: str) -> int | None:
        return (await self.counters(name))(name)
