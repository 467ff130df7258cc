"""The rules for hosts and addresses, as pure functions. Nothing here opens a connection."""

import os
from ipaddress import ip_interface

import pytest

from connector_codex.destinations import Destination
from connector_codex.runtime.sandbox import proxy, upstream

OWN = [ip_interface("10.0.0.5/24"), ip_interface("2a00:1::5/64")]


def verdict(address, *listed):
    found = [Destination.parse(address)]
    try:
        proxy.check_addresses(Destination("a.test"), found, [*map(Destination.parse, listed)], OWN)
    except proxy.TunnelRefused as refusal:
        return "never" if "never" in str(refusal) else "private"
    return "open"


def test_a_destination_has_one_spelling():
    spellings = {
        "A.Test.:443": "a.test",
        "*.a.test:8443": "*.a.test:8443",
        "10.1.2.3:80": "10.1.2.3:80",
        "[FD00:0::1]:443": "[fd00::1]",
    }
    assert {text: str(Destination.parse(text)) for text in spellings} == spellings


@pytest.mark.parametrize(
    "text", ["a:0", "a:65536", "a:", "a/b", "me@a", "a\nb", "fd00::1", "[fe80::1%lo]", "[::2]x"]
)
def test_what_is_no_destination_is_refused(text):
    with pytest.raises(ValueError):  # noqa: PT011
        Destination.parse(text)


def test_listing_never_opens_this_machine_or_a_link_local_address():
    never = ["127.0.0.2", "0.0.0.0", "0.1.2.3", "169.254.7.7", "224.0.0.1", "10.0.0.5", "localhost"]
    never += ["[::1]", "[::]", "[fe80::1]", "[2a00:1::5]", "[::ffff:10.0.0.5]", "a.localhost"]
    never += ["[::ffff:127.0.0.1]", "[64:ff9b::169.254.7.7]"]
    assert {address: verdict(address, address) for address in never} == dict.fromkeys(
        never, "never"
    )


@pytest.mark.parametrize("address", ["10.0.0.6", "100.64.0.1", "[fd00::1]", "[2a00:1::6]"])
def test_a_private_address_opens_only_by_its_number_and_port(address):
    assert verdict(address, address) == "open"
    assert verdict(address, "a.test", f"{address}:8443", "*.0.6", "*.1") == "private"
    assert verdict("[2a00:2::6]") == "open"


def test_no_proxy_takes_domains_ports_and_networks(monkeypatch):
    exceptions = "A.test, .b.test *.c.test,d.test:8443,10.0.0.0/8,fd00::1,,"
    monkeypatch.setattr(os, "environ", {"ALL_PROXY": "theirs", "no_proxy": exceptions})
    direct = ["a.test", "x.a.test:80", "b.test", "x.c.test", "d.test:8443", "10.1.2.3", "[fd00::1]"]
    for host in [*direct, "xa.test", "d.test", "11.1.2.3"]:
        via = upstream.proxy_for(Destination.parse(host), "https")
        assert via == (None if host in direct else "theirs"), host
    os.environ["no_proxy"] = "*"
    assert upstream.proxy_for(Destination("e.test"), "https") is None
