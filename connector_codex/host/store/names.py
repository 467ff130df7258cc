"""What people call a scope, and which scopes they mean by a name."""

from dataclasses import dataclass

from connector_codex.host.request import OPERATOR, ScopeId
from connector_codex.host.store.database import Database

_SCOPES = "SELECT scope FROM threads UNION SELECT scope FROM requests"
_OF_AN_OPEN_REQUEST = f"""SELECT json_extract(body, '$.asker.sender.name') FROM requests
    WHERE scope = ? AND json_extract(body, '$.asker.sender.principal') != '{OPERATOR}'
    ORDER BY arrival DESC LIMIT 1"""
_OF_A_TURN = f"""SELECT json_extract(value, '$.name') FROM turns, json_each(senders)
    WHERE scope = ? AND json_extract(value, '$.principal') != '{OPERATOR}'
    ORDER BY turns.id DESC LIMIT 1"""


@dataclass(frozen=True)
class ScopeNames:
    """Translates between scopes and the names that an operator types and reads."""

    _db: Database

    def of(self, scope: ScopeId) -> str | None:
        """Return the scope's channel, `seat`, `pull/N`, or the name that its sender last gave."""
        if scope.kind == "channel":
            return f"#{scope.name}"
        if scope.kind == "pull":
            return f"pull/{scope.name.rpartition('/')[2]}"
        if scope.kind == "seat":
            return scope.kind
        row = self._db.one(_OF_AN_OPEN_REQUEST, str(scope)) or self._db.one(_OF_A_TURN, str(scope))
        return str(row[0]) if row and row[0] else None

    def scopes_called(self, word: str) -> list[ScopeId]:
        """Return the scopes that a word can mean.

        Anyone can take any name, so ids and #channels are tried first, and no name can stand for
        one.
        """
        scopes = [ScopeId.parse(scope) for (scope,) in self._db.all(_SCOPES).fetchall()]
        if word.startswith("#"):
            word = f"channel:{word[1:]}"
        if word.startswith("pull/"):
            return [scope for scope in scopes if scope.kind == "pull" and self.of(scope) == word]
        if word.startswith(("dm:", "channel:", "seat:", "pull:")):
            return [scope for scope in scopes if str(scope) == word]
        if by_principal := [each for each in scopes if each.kind == "dm" and each.name == word]:
            return by_principal
        wanted = word.removeprefix("@").casefold()
        return [
            each
            for each in scopes
            if each.origin == word or (self.of(each) or "").casefold() in (wanted, f"#{wanted}")
        ]
