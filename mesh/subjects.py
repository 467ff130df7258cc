"""Where things live in a space: its subjects, streams and buckets."""

from typing import NamedTuple

from mesh.errors import Invalid
from mesh.names import PRINCIPAL, Address, Channel, Direct, Role, space_token


class Route(NamedTuple):
    """What a subject proves about a message. The broker polices subjects, but not payloads."""

    sender: str
    address: Address


class Bucket(NamedTuple):
    name: str

    @property
    def stream(self) -> str:
        return f"KV_{self.name}"

    def subject(self, key: str) -> str:
        return f"$KV.{self.name}.{key}"

    def key(self, subject: str) -> str:
        return subject.removeprefix(self.subject(""))


class Space:
    def __init__(self, name: str) -> None:
        self.name = name
        self.token = token = space_token(name)
        self.prefix = f"cotal.{token}"
        self.chat_stream = f"CHAT_{token}"
        self.dm_stream = f"DM_{token}"
        self.task_stream = f"TASK_{token}"
        self.backstop_stream = f"DLV_{token}"
        self.presence = Bucket(f"cotal_presence_{token}")
        self.registry = Bucket(f"cotal_channels_{token}")
        self.delivery = Bucket(f"cotal_delivery_{token}")

    def subject(self, sender: str, address: Address) -> str:
        match address:
            case Channel(name):
                return f"{self.prefix}.chat.{sender}.{name}"
            case Direct(principal):
                return f"{self.prefix}.inst.{principal}.{sender}"
            case Role(name):
                return f"{self.prefix}.svc.{name}.{sender}"

    def stream(self, address: Address) -> str:
        streams = {Channel: self.chat_stream, Direct: self.dm_stream, Role: self.task_stream}
        return streams[type(address)]

    def channel_filter(self, pattern: str) -> str:
        return f"{self.prefix}.chat.*.*.{pattern}"

    def route(self, subject: str) -> Route:
        """The inverse of `subject`. Raises `Invalid` for anything that is not a delivery."""
        address: Address
        match subject.split("."):
            case ["cotal", self.token, "chat", owner, actor, *channel]:
                address = Channel(".".join(channel))
            case ["cotal", self.token, "inst", to_owner, to_actor, owner, actor]:
                address = Direct(f"{to_owner}.{to_actor}")
            case ["cotal", self.token, "svc", role, owner, actor]:
                address = Role(role)
            case _:
                raise Invalid("The subject is not that of a delivery.")
        PRINCIPAL.check(sender := f"{owner}.{actor}")
        return Route(sender, address)
