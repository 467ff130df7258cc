"""A mesh's operator: the keys and JWTs that put a nats-server in operator mode, and the grants.

The grants are those of upstream's `agent` and `operator` profiles, written out row by row. Nothing
here comes from `mesh`, so that they check it.
"""

import base64
import json
import os
import re
import time
from dataclasses import dataclass

import nkeys


class Key:
    def __init__(self, prefix=nkeys.PREFIX_BYTE_USER):
        self.seed = nkeys.encode_seed(os.urandom(32), prefix).decode()
        self._pair = nkeys.from_seed(bytearray(self.seed.encode()))
        self.public = self._pair.public_key.decode()

    def sign(self, **claims):
        header = {"typ": "JWT", "alg": "ed25519-nkey"}
        claims = {"jti": os.urandom(8).hex(), "iat": int(time.time()), "iss": self.public, **claims}
        signed = ".".join(_base64(json.dumps(part).encode()) for part in (header, claims))
        return f"{signed}.{_base64(self._pair.sign(signed.encode()))}"


def _base64(data):
    return base64.urlsafe_b64encode(data).rstrip(b"=").decode()


UNLIMITED = {"subs": -1, "data": -1, "payload": -1}


class Operator:
    def __init__(self):
        self._key = Key(nkeys.PREFIX_BYTE_OPERATOR)
        self._system = Key(nkeys.PREFIX_BYTE_ACCOUNT)
        self.account = Key(nkeys.PREFIX_BYTE_ACCOUNT)

    def server_config(self):
        storage = {"mem_storage": -1, "disk_storage": -1, "streams": -1, "consumer": -1}
        operator = self._key.sign(sub=self._key.public, nats={"type": "operator", "version": 2})
        return f"""
            max_control_line: 65536
            operator: {operator}
            system_account: {self._system.public}
            resolver: MEMORY
            resolver_preload: {{
                {self._system.public}: {self._account_jwt(self._system, {})}
                {self.account.public}: {self._account_jwt(self.account, storage)}
            }}
        """

    def mint(self, path, key, grants=None, lifetime=24 * 3600, age=0):
        """Write a creds file in one step, as a manager does. With no grants it may do anything."""
        nats = {"type": "user", "version": 2, **UNLIMITED, **(grants or {})}
        times = {"iat": int(time.time() - age), "exp": int(time.time() + lifetime)}
        jwt = self.account.sign(sub=key.public, name="agent", nats=nats, **times)
        draft = path.with_suffix(".draft")
        draft.write_text(
            f"-----BEGIN NATS USER JWT-----\n{jwt}\n------END NATS USER JWT------\n\n"
            f"-----BEGIN USER NKEY SEED-----\n{key.seed}\n------END USER NKEY SEED------\n"
        )
        return draft.replace(path)

    def _account_jwt(self, account, storage):
        limits = {**UNLIMITED, "conn": -1, "leaf": -1, "imports": -1, "exports": -1, **storage}
        nats = {"type": "account", "version": 2, "limits": limits}
        return self._key.sign(sub=account.public, nats=nats)


@dataclass
class Seat:
    """What an agent's grants are made from."""

    space: str
    owner: str
    actor: str
    uid: str
    role: str | None
    read: tuple[str, ...]
    post: tuple[str, ...]
    later: bool
    """Whether the mesh has the rows that upstream added after its specification of 2026-10-19."""

    @property
    def principal(self):
        return f"{self.owner}.{self.actor}"

    @property
    def key(self):
        return f"{self.owner}-{self.actor}-{self.uid}"

    def grants(self, inboxes=None):
        s, p, me = self.space, f"cotal.{self.space}", self.principal
        deny = _expand(
            f"$JS.API.CONSUMER.CREATE.{{DM_{s},TASK_{s},DLV_{s}}}",
            f"$JS.API.CONSUMER.CREATE.{{DM_{s},TASK_{s},DLV_{s}}}.>",
            f"$JS.API.CONSUMER.DURABLE.CREATE.{{DM_{s},TASK_{s},DLV_{s}}}.>",
        )
        subscribe = _expand(
            *(inboxes or [f"_INBOX_{self.actor}.>"]),
            *(f"{p}.chat.*.*.{channel}" for channel in self.read),
            f"{p}.ctl.delivery.{me}.>",
            f"{p}.live.{{manager,delivery}}.{me}.>",
            f"{p}.ep.reply.*.*.*.{me}.{self.uid}.*",
            *([f"{p}.take.{self.role}.{me}.>"] if self.later and self.role else []),
            *([f"{p}.evp.{self.owner}.*"] if self.later else []),
            *([f"{p}.ep.prin.agent.{me}.{self.uid}.*.*.*.*.*.*.*"] if self.later else []),
        )
        publish = _expand(*self._common_rows(), *self._role_rows(), *self._later_rows())
        return {
            "pub": {"allow": publish, "deny": deny},
            "sub": {"allow": subscribe},
            "tags": [f"owner:{self.owner}", f"actor:{self.actor}", f"principal:{me}"],
        }

    def _common_rows(self):
        s, p, me, k = self.space, f"cotal.{self.space}", self.principal, self.key
        pkv, ckv, dkv = (f"KV_cotal_{name}_{s}" for name in ("presence", "channels", "delivery"))
        yield from (f"{p}.chat.{me}.{channel}" for channel in self.post)
        yield from (f"{p}.inst.*.*.{me}", f"{p}.svc.*.{me}", f"{p}.ctl.delivery.{me}")
        yield f"{p}.live.{{manager,delivery}}.{me}"
        yield from (f"$KV.cotal_presence_{s}.{me}", "$JS.API.INFO", "$JS.FC.>")
        yield f"$JS.API.STREAM.INFO.{{CHAT_{s},{pkv},{ckv},{dkv}}}"
        yield f"$JS.API.STREAM.MSG.GET.{{{ckv},{dkv}}}"
        yield f"$JS.API.CONSUMER.{{CREATE,INFO}}.{{{pkv},{ckv}}}.>"
        for channel in self.read:
            yield f"$JS.API.CONSUMER.CREATE.CHAT_{s}.chathist_{k}.{p}.chat.*.*.{channel}"
        yield f"$JS.API.CONSUMER.{{INFO,MSG.NEXT,DELETE}}.CHAT_{s}.chathist_{k}"
        yield f"$JS.API.CONSUMER.{{INFO,MSG.NEXT}}.DM_{s}.dm_{k}"
        yield f"$JS.ACK.DM_{s}.dm_{k}.>"
        if self.read or not self.later:
            yield f"$JS.API.CONSUMER.INFO.DLV_{s}.dlv_{k}"
            yield f"$JS.API.CONSUMER.MSG.NEXT.DLV_{s}.dlv_{k}"
            yield f"$JS.ACK.DLV_{s}.dlv_{k}.>"
        yield f"{p}.ep.one.*.describe.{me}.{self.uid}.*"
        yield f"{p}.ep.one.delivery.{{join,leave,list}}.{me}.{self.uid}.*"
        commands = "{stop,turn-pending,turn-yield,run-answer}"
        yield f"{p}.ep.one.manager.{commands}.self.{me}.{self.uid}.*"
        yield f"$JS.API.DIRECT.GET.EPC_{s}.{p}.epc.>"

    def _role_rows(self):
        if self.role:
            yield f"$JS.API.STREAM.INFO.TASK_{self.space}"
            yield f"$JS.API.CONSUMER.{{INFO,MSG.NEXT}}.TASK_{self.space}.svc_{self.role}"
            yield f"$JS.ACK.TASK_{self.space}.svc_{self.role}.>"

    def _later_rows(self):
        if not self.later:
            return
        s, p = self.space, f"cotal.{self.space}"
        readers = f"EVP_{s}.hist_{self.actor}_{{0,1,2,3,4,5,6,7}}"
        yield f"$JS.API.DIRECT.GET.KV_cotal_{{presence,channels}}_{s}"
        yield f"{p}.ep.prin-reply.agent.{self.principal}.{self.uid}.*.*.*.*.*"
        yield from (f"{p}.evp.{self.principal}", f"$JS.API.STREAM.INFO.EVP_{s}")
        yield f"$JS.API.CONSUMER.CREATE.{readers}.{p}.evp.{self.owner}.*"
        yield f"$JS.API.CONSUMER.{{INFO,MSG.NEXT,DELETE}}.{readers}"
        if self.role:
            yield f"{p}.take.{self.role}.{self.principal}"


def sender_grants(s, nkey):
    """The five-minute credential that `cotal send` mints for a person. It has no inbox."""
    p, me = f"cotal.{s}", f"local.{nkey}"
    pkv, ckv = f"KV_cotal_presence_{s}", f"KV_cotal_channels_{s}"
    publish = _expand(
        *(f"{p}.chat.{me}.>", f"{p}.inst.*.*.{me}", f"{p}.svc.*.{me}"),
        *(f"$KV.cotal_presence_{s}.{me}", "$JS.API.INFO", "$JS.FC.>"),
        f"$JS.API.STREAM.INFO.{{{pkv},{ckv}}}",
        f"$JS.API.STREAM.MSG.GET.{ckv}",
        f"$JS.API.CONSUMER.{{CREATE,INFO}}.{{{pkv},{ckv}}}.>",
        f"$JS.API.DIRECT.GET.{{{pkv},{ckv},{ckv}.>}}",
    )
    return {"pub": {"allow": publish}, "sub": {"allow": [f"_INBOX_{nkey}.>"]}}


def _expand(*rows):
    """Braces stand for one row for each of their choices."""
    expanded = []
    for row in rows:
        if braces := re.search(r"\{(.*?)\}", row):
            expanded += _expand(*(row.replace(braces[0], c, 1) for c in braces[1].split(",")))
        else:
            expanded.append(row)
    return expanded
