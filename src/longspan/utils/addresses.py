"""Which addresses only this machine can reach."""

import ipaddress


def is_loopback(name: str) -> bool:
    """By its spelling: what another name resolves to depends on where it is asked, and on whoever owns it."""
    try:
        return ipaddress.ip_address(name).is_loopback
    except ValueError:
        return name == "localhost"
