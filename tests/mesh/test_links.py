"""Finding a mesh."""

import json

import pytest

import mesh
from mesh import Access, Link, Password, Token


@pytest.mark.parametrize(
    ("text", "link"),
    [
        ("cotal://host/main", Link(Access(("nats://host:4222",), "main"))),
        (
            "cotals://s%2F3@[::1]:7/my%20space?channel=a,team.%3E",
            Link(Access(("nats://[::1]:7",), "my space", Token("s/3"), tls=True), ("a", "team.>")),
        ),
        (
            " cotal://ada:p%40ss@host/main?channel=old&channels=new\r\n",
            Link(Access(("nats://host:4222",), "main", Password("ada", "p@ss")), ("new",)),
        ),
    ],
)
def test_a_link_is_read_and_written_back(text, link):
    assert Link.parse(text) == link == Link.parse(str(link))


@pytest.mark.parametrize(
    "text",
    [
        "cotal://s3cret@host",
        "https://s3cret@host/main",
        "cotal://s3cret@host:port/main",
        "cotal://s3cret/more@host/main",
        "cotal://s3cret/more?yet@host/main",
        "",
    ],
)
def test_a_bad_link_is_refused_without_quoting_its_secret(text):
    with pytest.raises(mesh.Invalid, match="not a join link") as refusal:
        Link.parse(text)
    assert "s3cret" not in str(refusal.value)


@pytest.mark.parametrize(
    "server", ["nats://u:s3cret@host", "http://host", "host:99999", "host/space", "", "a b"]
)
def test_a_bad_server_address_is_refused_before_any_dial(server):
    with pytest.raises(mesh.Invalid, match="server address") as refusal:
        Access((server,), "main")
    assert "s3cret" not in str(refusal.value)


@pytest.mark.parametrize("auth", [Token("s3cret"), Password("ada", "s3cret")])
def test_secrets_stay_out_of_repr(auth):
    assert "s3cret" not in repr(Link(Access(("host",), "main", auth)))


def test_the_local_mesh_is_the_one_that_the_official_cli_calls_current(tmp_path, monkeypatch):
    monkeypatch.setenv("COTAL_HOME", str(tmp_path))
    assert mesh.local_mesh() is None

    (tmp_path / "current-mesh").write_text("work\r\n", "utf-8-sig")
    (meshes := tmp_path / "meshes").mkdir()
    (meshes / "a-broken.json").write_text("{")
    (meshes / "b-other.json").write_text(json.dumps({"space": "play", "server": "nats://play"}))
    assert mesh.local_mesh() is None

    record = {"space": "work", "server": "nats://work:4222", "tlsRequired": True}
    (meshes / "c.json").write_text(json.dumps(record), "utf-8-sig")
    assert mesh.local_mesh() == Access(("nats://work:4222",), "work", tls=True)
