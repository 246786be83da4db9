"""The bearer token and the TLS certificate."""

import hmac
import re
import ssl

from trtpool.config.gateway import GatewayConfig, TlsConfig
from trtpool.errors import ConfigError

MIN_TOKEN_LENGTH = 16


class Token:
    """Admits the holders of the configured token, or everyone where there is none."""

    def __init__(self, config: GatewayConfig) -> None:
        self._secret = b""
        if path := config.token_file:
            try:
                text = path.read_text("utf-8-sig").strip()
            except (OSError, UnicodeError) as error:
                raise ConfigError(f"gateway.token_file: cannot read {path}: {error}") from None
            if len(text) < MIN_TOKEN_LENGTH or not re.fullmatch(r"[!-~]+", text):
                raise ConfigError(
                    f"gateway.token_file: {path} must hold one word of at least {MIN_TOKEN_LENGTH} ASCII "
                    "characters; make one with `openssl rand -hex 32`"
                )
            self._secret = text.encode()

    def __bool__(self) -> bool:
        return bool(self._secret)

    def admits(self, authorization: str) -> bool:
        if not self._secret:
            return True
        scheme, _, given = authorization.partition(" ")
        offered = given.strip().encode(errors="replace")
        return scheme.lower() == "bearer" and hmac.compare_digest(offered, self._secret)


def tls_context(tls: TlsConfig) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    try:
        # Without a password OpenSSL would prompt for one on the terminal.
        context.load_cert_chain(tls.certificate, tls.key, password="")
    except OSError as error:
        raise ConfigError(
            f"gateway.tls: {tls.certificate} and {tls.key} must be a PEM certificate and its "
            f"unencrypted key: {error}"
        ) from None
    return context
