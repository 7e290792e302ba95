"""The text of a GitHub issue: its title, its description, and what its author added."""

import json
import os
import re
from typing import Any

import httpx

from vrepro.errors import InputError, UntestableError
from vrepro.importer import MAX_BYTES
from vrepro.text import decode_text

_ISSUE = re.compile(
    r"https://(?:www\.)?github\.com/(\w[\w-]*)/([\w.-]+)/(?:issues|pull)/(\d{1,9})(?:[/?#].*)?"
)
_COMMENTS_A_PAGE, _MOST_PAGES = 100, 100
_FIX = "save its text in a file, and give that"


def is_web_address(text: str) -> bool:
    return bool(re.match(r"https?://", text))


def fetch_issue(url: str) -> tuple[str, bytes]:
    """The issue's plain address, and its text. Other people's comments may tell of other bugs."""
    if not (found := _ISSUE.fullmatch(url.strip())) or not found[2].strip("."):
        raise InputError(
            f"{url[:200]} is no GitHub issue, as in https://github.com/ORG/REPO/issues/1; {_FIX}"
        )
    owner, repository, number = found.groups()
    link = f"https://github.com/{owner}/{repository}/issues/{number}"
    address = f"{os.environ.get('GITHUB_API_URL') or 'https://api.github.com'}/repos/{owner}/{repository}"
    token = os.environ.get("GITHUB_TOKEN") or os.environ.get("GH_TOKEN")
    headers = {"Authorization": f"Bearer {token.strip()}"} if token else {}
    try:
        with httpx.Client(headers=headers, timeout=30, follow_redirects=True) as client:
            issue = _get(client, f"{address}/issues/{number}", link)
            comments: list[dict[str, Any]] = []
            for page in range(1, _MOST_PAGES + 1):
                if len(comments) >= (issue.get("comments") or 0):
                    break
                query = f"per_page={_COMMENTS_A_PAGE}&page={page}"
                if not (more := _get(client, f"{address}/issues/{number}/comments?{query}", link)):
                    break
                comments += more
        return link, _text_of(issue, comments, link)
    except (httpx.HTTPError, httpx.InvalidURL, UnicodeEncodeError) as error:
        raise UntestableError(f"cannot fetch {link} ({type(error).__name__}); {_FIX}") from error
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise UntestableError(f"GitHub's answer for {link} is no issue; {_FIX}") from error


def _author(post: dict[str, Any]) -> str | None:
    """The API calls it `user`, and `gh` calls it `author`."""
    return (post.get("user") or post.get("author") or {}).get("login")


def _text_of(issue: dict[str, Any], comments: list[dict[str, Any]], link: str | None) -> bytes:
    added = [comment["body"] for comment in comments if _author(comment) == _author(issue)]
    parts = [issue.get("title") and f"# {issue['title']}", link, issue["body"], *added]
    return "\n\n".join(filter(None, parts)).encode(errors="replace")


def saved_issue(data: bytes) -> tuple[str | None, bytes]:
    """As `fetch_issue`, for the JSON of `gh issue view` or of the API. Any other text stays as it is."""
    try:
        issue = json.loads(decode_text(data))
        address = str(issue.get("html_url") or issue.get("url"))
        link, comments = address if _ISSUE.fullmatch(address) else None, issue.get("comments")
        return link, _text_of(issue, comments if isinstance(comments, list) else [], link)
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        return None, data


def _get(client: httpx.Client, address: str, link: str) -> Any:
    with client.stream("GET", address) as response:
        if response.status_code in (404, 410):
            raise InputError(
                f"there is no issue {link}; check the address, or set GITHUB_TOKEN if it is private"
            )
        if response.status_code != 200:
            raise UntestableError(
                f"GitHub answered {response.status_code} for {link}; set a valid GITHUB_TOKEN, or {_FIX}"
            )
        body = bytearray()
        for chunk in response.iter_bytes():
            if len(body := body + chunk) > MAX_BYTES:
                raise InputError(
                    f"{link} is over the limit of {MAX_BYTES // 10**6} MB; save a part in a file"
                )
    return json.loads(body)
