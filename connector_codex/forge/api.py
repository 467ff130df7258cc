"""Requests to a forge's REST API: one at a time, conditional where they can be, within its limits.

The token goes only to the API's own origin, whatever a redirect or a `Link` header names.

GitHub charges for each reply but a 304. `allowance_left` counts the charged replies of the last
hour against a tenth of the limit, so that whoever polls can leave the rest to the account's other
uses. A forge that announces no limit has none.
"""

import json
import math
import time
from collections import OrderedDict, deque
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any, TypeVar

import anyio
import httpx2
from pydantic import TypeAdapter, ValidationError

from connector_codex.forge.interface import ForgeAway, ForgeRefused, TokenRefused
from connector_codex.settings import FORGE_TOKEN
from connector_codex.text import counted, one_line

T = TypeVar("T")

HOUR = 3600
SHARE = 0.1
"""The part of the hourly limit that is ours."""
TIMEOUT = 30
"""Seconds for one request, with its redirects and its whole body."""
BETWEEN_WRITES = 1
"""The seconds that GitHub asks for between requests that change something."""
MAX_BODY = 32 * 2**20
MAX_REDIRECTS = 5
MAX_CACHED = 2000
"""The most replies that are kept for their ETags."""


@dataclass(frozen=True)
class Page:
    """A reply's parsed body, and what its headers say of the pages that follow."""

    body: Any
    etag: str | None
    following: str | None
    total: int | None


class Api:
    def __init__(self, root: str, token: str) -> None:
        self.root = root
        self._token = token
        self._turn = anyio.Lock()
        self._cache: OrderedDict[str, Page] = OrderedDict()
        self._charged: deque[float] = deque()
        self._limit: float | None = None
        self._quiet_until = -math.inf
        self._next_write = -math.inf

    @cached_property
    def _client(self) -> httpx2.AsyncClient:
        return httpx2.AsyncClient(
            headers={"User-Agent": "cotal-codex"},
            timeout=None,
            trust_env=self.root.startswith("https:"),  # A proxy could read a token on plain HTTP.
        )

    @property
    def allowance_left(self) -> float:
        while self._charged and self._charged[0] < anyio.current_time() - HOUR:
            self._charged.popleft()
        return max(0, 1 - len(self._charged) / (self._limit * SHARE)) if self._limit else 1

    async def aclose(self) -> None:
        with anyio.move_on_after(1, shield=True):
            await self._client.aclose()

    async def get(self, shape: type[T], path: str, **query: str | int) -> T:
        body: T = (await self.page(shape, self.url(path, query))).body
        return body

    async def page(self, shape: type[Any], url: str) -> Page:
        """Get one reply. If the forge says that it is unchanged, it comes from the cache."""
        known = self._cache.get(url)
        condition = {"If-None-Match": known.etag} if known and known.etag else {}
        async with self._exchange("GET", url, condition) as response:
            if known and response.status_code == httpx2.codes.NOT_MODIFIED:
                page = known
            else:
                total = _number(response, "x-total-count")
                page = Page(
                    _parsed(shape, await _body(response)),
                    response.headers.get("etag"),
                    response.links.get("next", {}).get("url"),
                    None if total is None else int(total),
                )
        self._cache.pop(url, None)
        if page.etag:
            self._cache[url] = page
        if len(self._cache) > MAX_CACHED:
            self._cache.popitem(last=False)
        return page

    async def post(self, shape: type[T], path: str, **fields: str) -> T:
        async with self._exchange("POST", self.url(path), {}, fields) as response:
            return _parsed(shape, await _body(response))

    async def tail(self, path: str, size: int) -> str:
        """Return the last `size` bytes of a text of any length."""
        end = b""
        async with self._exchange("GET", self.url(path), {}) as response:
            async for piece in response.aiter_bytes():
                end = (end + piece)[-size:]
        return end.decode(errors="replace")

    def url(self, path: str, query: Mapping[str, str | int] | None = None) -> str:
        return str(httpx2.URL(f"{self.root}{path}", params=query or None))

    @asynccontextmanager
    async def _exchange(
        self, method: str, url: str, headers: Mapping[str, str], fields: object = None
    ) -> AsyncIterator[httpx2.Response]:
        """Yield a reply that is a success or a 304, with its body still to be read."""
        async with self._turn:
            if (wait := self._quiet_until - anyio.current_time()) > 0:
                raise _rate_limited(wait)
            if method != "GET" and self._limit:
                await anyio.sleep_until(self._next_write)
            try:
                with anyio.fail_after(TIMEOUT):
                    response = await self._follow(method, httpx2.URL(url), headers, fields)
                    try:
                        await self._check(response)
                        yield response
                    finally:
                        await response.aclose()
            except TimeoutError:
                raise ForgeAway(f"The forge did not answer within {TIMEOUT} seconds") from None
            except (httpx2.HTTPError, httpx2.InvalidURL) as error:
                cause = self._quoted(str(error)) or type(error).__name__
                raise ForgeAway(f"The forge cannot be reached: {cause}") from None
            finally:
                if method != "GET":
                    self._next_write = anyio.current_time() + BETWEEN_WRITES

    async def _follow(
        self, method: str, url: httpx2.URL, headers: Mapping[str, str], fields: object
    ) -> httpx2.Response:
        for _ in range(MAX_REDIRECTS):
            ours = {"Authorization": f"Bearer {self._token}", "Accept": "application/json"}
            request = self._client.build_request(
                method, url, json=fields, headers={**ours, **headers} if self._is_ours(url) else {}
            )
            response = await self._client.send(request, stream=True)
            if self._is_ours(url):
                self._note_limits(response)
            if not response.has_redirect_location:
                return response
            await response.aclose()
            url = url.join(response.headers["location"])
            is_downgrade = url.scheme not in ("https", httpx2.URL(self.root).scheme)
            if is_downgrade or (method != "GET" and not self._is_ours(url)):
                break
        raise ForgeAway(
            "The forge redirects to where the peer will not follow",
            "The operator can give its present address with --forge-url.",
        )

    def _is_ours(self, url: httpx2.URL) -> bool:
        root = httpx2.URL(self.root)
        return (url.scheme, url.host, url.port) == (root.scheme, root.host, root.port)

    def _note_limits(self, response: httpx2.Response) -> None:
        now = anyio.current_time()
        self._limit = _number(response, "x-ratelimit-limit") or self._limit
        if self._limit and response.status_code != httpx2.codes.NOT_MODIFIED:
            self._charged.append(now)
        wait = _number(response, "retry-after") if response.is_error else None
        if wait is None and _number(response, "x-ratelimit-remaining") == 0:
            wait = max(1, (_number(response, "x-ratelimit-reset") or 0) - time.time())
        if wait is not None:
            self._quiet_until = now + min(wait, HOUR)

    async def _check(self, response: httpx2.Response) -> None:
        if not response.is_error:
            return
        status, said = response.status_code, self._quoted(_complaint(await _body(response)))
        if not self._is_ours(response.url):
            raise ForgeAway(f"The forge redirects to a host that answers HTTP {status}")
        now = anyio.current_time()
        if status == 429 or (status == 403 and "rate limit" in said.lower()):
            self._quiet_until = self._quiet_until if self._quiet_until > now else now + 60
        if status in (403, 429) and self._quiet_until > now:
            raise _rate_limited(self._quiet_until - now)
        if status == 401:
            remedy = f"The operator can put a new one in {FORGE_TOKEN}, and start the peer again."
            raise TokenRefused("The forge does not accept the peer's token", remedy)
        detail = f"HTTP {status}: {said}" if said else f"HTTP {status}"
        if status >= 500 or status == 408:
            raise ForgeAway(f"The forge has a fault ({detail})")
        remedy = "The operator can check the peer's access with `cotal-codex doctor`."
        raise ForgeRefused(f"The forge refused ({detail})", remedy, status=status)

    def _quoted(self, text: str) -> str:
        return one_line(text.replace(self._token, "[hidden]"))[:300]


async def _body(response: httpx2.Response) -> bytes:
    body = bytearray()
    async for piece in response.aiter_bytes():
        body += piece
        if len(body) > MAX_BODY:
            raise ForgeAway(f"The forge's reply is over {MAX_BODY // 2**20} MB")
    return bytes(body)


_adapter = cache(TypeAdapter)


def _parsed(shape: type[T], body: bytes) -> T:
    try:
        parsed: T = _adapter(shape).validate_python(json.loads(body))  # type: ignore[arg-type]
    except (ValueError, ValidationError):
        cause = "The forge's reply is not what its API should give"
        raise ForgeAway(cause, "The operator can check --forge and --forge-url.") from None
    return parsed


def _complaint(body: bytes) -> str:
    """Return the reason in an error's body. GitHub gives a 422's in a list of its own."""
    with suppress(ValueError, AttributeError, TypeError):
        error = json.loads(body)
        more = (e.get("message") if isinstance(e, dict) else e for e in error.get("errors") or ())
        return ": ".join(filter(None, [error.get("message"), *more]))
    return ""


def _number(response: httpx2.Response, header: str) -> float | None:
    value = response.headers.get(header, "")
    return float(value) if value.isascii() and value.isdigit() and len(value) < 16 else None


def _rate_limited(wait: float) -> ForgeAway:
    remedy = f"Try again in {counted(math.ceil(wait / 60), 'minute')}."
    return ForgeAway("The forge's rate limit has been reached", remedy, wait=wait)
