"""A client for the Cotal agent mesh. Start with `connect`; docs/library.md has an example."""

from mesh.access import Access, Auth, Creds, Invitation, Password, Token, UserAuth
from mesh.client import ChannelInfo, Client, connect
from mesh.creds import Grants
from mesh.delivery import Delivery, Source
from mesh.endpoint import ContextUse, Controls
from mesh.errors import Denied, Invalid, MeshError, TooLarge, Unavailable, Unreachable
from mesh.events import EventPlane
from mesh.layout import create_space
from mesh.leases import ACK, TERM, nak_after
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
from mesh.removals import Removals
from mesh.roster import Roster
from mesh.runs import Ending, Run
from mesh.tasks import Signal, background
from mesh.turns import Turn, Turns

__all__ = [
    "ACK",
    "TERM",
    "Access",
    "Address",
    "Auth",
    "Card",
    "Channel",
    "ChannelInfo",
    "Client",
    "Condition",
    "ContextUse",
    "Controls",
    "Creds",
    "Delivery",
    "Denied",
    "Direct",
    "Ending",
    "EventPlane",
    "Grants",
    "Invalid",
    "Invitation",
    "Kind",
    "Link",
    "Member",
    "MeshError",
    "Message",
    "Part",
    "Password",
    "Presence",
    "Removals",
    "Role",
    "Roster",
    "Run",
    "Sender",
    "Signal",
    "Source",
    "Status",
    "Token",
    "TooLarge",
    "Turn",
    "Turns",
    "Unavailable",
    "Unreachable",
    "UserAuth",
    "background",
    "channel_matches",
    "connect",
    "create_space",
    "is_owner",
    "is_principal",
    "local_mesh",
    "mentions_in",
    "nak_after",
]
