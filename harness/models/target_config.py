"""The `target` group: where the frozen model that a loss imitates runs. Imports no torch."""

from dataclasses import dataclass, fields
from typing import Annotated, Literal
from urllib.parse import urlsplit

from harness.config.fields import Count, NonNegative, Positive, PositiveInt, as_list
from harness.errors import UserError

_KIND_OF_KEY = {"shard_size": "sharded"}  # the others belong to vllm


@dataclass(frozen=True)
class TargetConfig:
    kind: Literal["local", "sharded", "vllm"] = "local"
    shard_size: PositiveInt | None = None
    url: Annotated[str | list[str], "one or several"] | None = None
    concurrency: PositiveInt = 8
    prefetch_gb: NonNegative = 2.0
    timeout: Positive = 120.0
    retries: Count = 5
    tolerance: Positive | None = None

    def __post_init__(self) -> None:
        for key in fields(self)[1:]:
            kind = _KIND_OF_KEY.get(key.name, "vllm")
            if kind != self.kind and getattr(self, key.name) != key.default:
                raise UserError(f"target.{key.name} has no effect with target={self.kind}. Use target={kind}.")
        if not all(map(_is_plain_url, as_list(self.url))):  # not repeated here, since it may hold a password
            raise UserError("target.url must look like http://HOST:PORT, with any key in $OPENAI_API_KEY.")

    @property
    def urls(self) -> list[str]:
        """Each server once, without the API's own path."""
        return list(dict.fromkeys(url.rstrip("/").removesuffix("/v1") for url in as_list(self.url)))

    def shards(self, ranks: int, trained_shards: int) -> int:
        """Into how many parts the layers are cut, where the trained weights are cut into `trained_shards`."""
        if self.kind != "sharded" or ranks == 1:
            return 1
        size = self.shard_size or (trained_shards if trained_shards > 1 else ranks)
        if ranks % size:
            sizes = [str(each) for each in range(2, ranks + 1) if ranks % each == 0]
            raise UserError(
                f"{ranks} ranks cannot form groups of {size}. Set target.shard_size to {' or '.join(sizes[-4:])}."
            )
        return size


def _is_plain_url(url: str) -> bool:
    try:
        parts = urlsplit(url)
        has_address = parts.scheme in ("http", "https") and bool(parts.hostname) and parts.port != 0
    except ValueError:
        return False
    return has_address and url.isascii() and url.isprintable() and not set(url) & set("@?# ")
