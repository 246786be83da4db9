"""The `gateway:` section, which tunes the servers that `http:` and `grpc:` turn on."""

from trtpool.config.base import Section


class GatewayConfig(Section):
    pass


def check_endpoint(endpoint: str, gateway: GatewayConfig) -> None:
    """Raise ValueError unless `endpoint` is a HOST:PORT that these settings may listen on."""
