"""Tells a chat or another service of a sweep that has news."""

import html

import httpx

from vrepro.errors import InputError
from vrepro.report.sweep import headline, outline, where
from vrepro.search.sweep.summary import Sweep


def check_webhook(url: str) -> None:
    try:
        if httpx.URL(url).scheme in ("http", "https") and httpx.URL(url).host:
            return
    except httpx.InvalidURL:
        pass
    raise InputError("--webhook takes a URL that starts with https:// or http://")


def post(url: str, sweep: Sweep) -> str | None:
    """What went wrong, if anything; never with the URL, which is a secret."""
    lines = [f"vrepro: {headline(sweep)}"]
    for section in outline(sweep):
        for group in section.groups if section.tone != "note" or sweep.outcome == "untested" else ():
            lines.append(f"{section.heading}: {group.title} ({'; '.join(map(where, group.remarks))})")
    # Slack and its like read <...> as a mention or a link.
    body = {"text": html.escape("\n".join(lines)[:3500], quote=False), "sweep": sweep.model_dump(mode="json")}
    try:
        response = httpx.post(url, json=body, timeout=20)
    except httpx.HTTPError as error:
        return f"the webhook could not be reached ({type(error).__name__})"
    return None if response.is_success else f"the webhook answered with status {response.status_code}"
