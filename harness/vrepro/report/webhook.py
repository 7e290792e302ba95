"""Tells a chat or another service of a sweep that has news."""

import html
import time

import httpx

from vrepro.errors import InputError
from vrepro.nights.summary import Sweep
from vrepro.report.sweep import headline, outline, where

_MOST_CHARACTERS = 3500  # Slack splits a message at 4,000.
_TRIES, _LONGEST_WAIT = 3, 30


def check_webhook(url: str) -> None:
    try:
        if httpx.URL(url).scheme in ("http", "https") and httpx.URL(url).host:
            return
    except httpx.InvalidURL:
        pass
    raise InputError("--webhook takes a URL that starts with https:// or http://")


def _send(url: str, body: object) -> httpx.Response:
    """Slack takes one message a second, and says with status 429 how long to wait."""
    for tries_left in reversed(range(_TRIES)):
        response = httpx.post(url, json=body, timeout=20)
        if not tries_left or response.status_code not in (429, 503):
            break
        asked = response.headers.get("Retry-After", "")
        time.sleep(min(int(asked) if asked.isdecimal() else 1, _LONGEST_WAIT))
    return response


def post(url: str, sweep: Sweep) -> str | None:
    """What went wrong, if anything; never with the URL, which is a secret."""
    lines = [f"vrepro: {headline(sweep)}"]
    for section in outline(sweep.news):
        for group in section.groups:
            lines.append(f"{section.heading}: {group.title} ({'; '.join(map(where, group.remarks))})")
    # Slack and its like read <...> as a mention or a link.
    text = html.escape("\n".join(lines), quote=False)
    if len(text) > _MOST_CHARACTERS:
        text = text[:_MOST_CHARACTERS].rsplit("\n", 1)[0] + "\nThe report has the rest."
    try:
        response = _send(url, {"text": text, "sweep": sweep.model_dump(mode="json")})
    except httpx.HTTPError as error:
        return f"the webhook could not be reached ({type(error).__name__})"
    if response.is_success:
        return None
    # Slack answers with one word, such as channel_is_archived. A longer page could repeat the URL.
    said = f" ({response.text})" if response.text.isidentifier() else ""
    return f"the webhook answered with status {response.status_code}{said}"
