"""Which addresses only this machine can reach."""

import ipaddress


def is_loopback(name: str) -> bool:
    """By its spelling. What another name resolves to is up to whoever owns it."""
    try:
        return ipaddress.ip_address(name).is_loopback
    except ValueError:
        return name == "localhost"
