"""A client for the Cotal agent mesh. Start with `connect`; docs/library.md has an example."""

from mesh.access import Access, Auth, Creds, Password, Token, UserAuth
from mesh.client import ChannelInfo, Client, connect
from mesh.creds import Grants
from mesh.delivery import Delivery, Source
from mesh.errors import Denied, Invalid, MeshError, TooLarge, Unavailable, Unreachable
from mesh.layout import create_space
from mesh.links import Link, local_mesh
from mesh.member import Kind, Member
from mesh.message import Message, Part, Sender
from mesh.names import (
    Address,
    Channel,
    Direct,
    Role,
    channel_matches,
    is_owner,
    is_principal,
    mentions_in,
)
from mesh.presence import Card, Condition, Presence, Status
from mesh.roster import Roster

__all__ = [
    "Access",
    "Address",
    "Auth",
    "Card",
    "Channel",
    "ChannelInfo",
    "Client",
    "Condition",
    "Creds",
    "Delivery",
    "Denied",
    "Direct",
    "Grants",
    "Invalid",
    "Kind",
    "Link",
    "Member",
    "MeshError",
    "Message",
    "Part",
    "Password",
    "Presence",
    "Role",
    "Roster",
    "Sender",
    "Source",
    "Status",
    "Token",
    "TooLarge",
    "Unavailable",
    "Unreachable",
    "UserAuth",
    "channel_matches",
    "connect",
    "create_space",
    "is_owner",
    "is_principal",
    "local_mesh",
    "mentions_in",
]
