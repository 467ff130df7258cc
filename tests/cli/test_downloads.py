"""Saving the files that come with a reply."""

import hashlib
from base64 import b64encode

import pytest

from connector_codex.client.downloads import Downloads, safe_name, write_new
from connector_codex.client.history import ChatHistory
from connector_codex.protocol import Piece, ReplyFile, ReplyMark
from mesh import Delivery, Message


@pytest.mark.parametrize(
    ("path", "name"),
    [
        ("/tmp/été 1.png", "été_1.png"),
        ("../../.ssh/authorized_keys", "authorized_keys"),
        ("..\\a\\.envrc", "_envrc"),
        ("a/..", "_."),
        (".", "_"),
        ("a/", "file"),
        ("-rf\x1b\n\0", "_rf_"),
        ("é" * 300 + ".pdf", "é" * 98 + ".pdf"),
    ],
)
def test_a_name_is_never_a_path(path, name):
    assert safe_name(path) == name


def test_nothing_is_overwritten_or_written_through_a_link(tmp_path):
    (tmp_path / "a.tar.gz").write_text("mine")
    (tmp_path / "a-2.tar.gz").symlink_to("elsewhere")
    saved = [write_new(tmp_path, "a.tar.gz", content).name for content in (b"1", b"2", b"1")]
    assert saved == ["a-3.tar.gz", "a-4.tar.gz", "a-3.tar.gz"]
    assert (tmp_path / "a.tar.gz").read_text() == "mine"
    assert not (tmp_path / "elsewhere").exists()


def from_the_peer(**fields):
    wire = {"id": "1", "ts": 1, "space": "main", "to": "local.ada", "parts": []}
    mark = ReplyMark(covers=("asked",), **fields).as_extra()
    message = Message.from_wire(wire | {"from": {"id": "local.peer", "name": "codex"}} | mark)
    return Delivery(message, "local.peer", message.address, "history", sent_at=1)


async def test_only_pieces_that_were_asked_for_are_kept_and_only_whole_files_saved(tmp_path):
    downloads = Downloads(ChatHistory(tmp_path / "chats"), "local.ada")
    piece = Piece(upload="asked", start=0, base64=b64encode(b"onetw").decode())
    files = [
        ReplyFile(path=each, size=3, sha256=hashlib.sha256(each.encode()).hexdigest())
        for each in ("one", "two")
    ]

    downloads.keep_piece(from_the_peer(type="progress", piece=piece), is_reply=False)
    assert [*tmp_path.iterdir()] == []
    downloads.keep_piece(from_the_peer(type="progress", piece=piece), is_reply=True)
    one, two = await downloads.save(from_the_peer(type="answer", files=files), tmp_path / "out")

    assert [*(tmp_path / "out").iterdir()] == [one.saved_as]
    assert (one.saved_as.read_text(), two.problem) == ("one", "it did not arrive whole")
