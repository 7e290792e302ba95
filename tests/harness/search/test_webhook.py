"""The webhook, against the limits and answers that Slack documents."""

import httpx
import pytest

from vrepro.report import webhook


@pytest.fixture
def post(night, monkeypatch):
    def post(*answers, names=("toy",)):
        texts, waits, left = [], [], list(answers)

        def answer(url, json, timeout):
            texts.append(json["text"])
            return left.pop(0)

        monkeypatch.setattr(webhook.httpx, "post", answer)
        monkeypatch.setattr(webhook.time, "sleep", waits.append)
        sweep = night(lambda plan: f"{plan.scenario.name} " + "<&>" * 50, names=names, retries=0)
        return webhook.post("https://hooks.example/secret", sweep), texts, waits

    return post


def test_it_waits_as_long_as_it_is_asked_to(post):
    trouble, texts, waits = post(httpx.Response(429, headers={"Retry-After": "7"}), httpx.Response(200))
    assert (trouble, len(texts), waits) == (None, 2, [7])
    assert "429" in post(*[httpx.Response(429)] * 3)[0]


def test_a_refusal_gives_slacks_word_but_no_page(post):
    assert "410 (channel_is_archived)" in post(httpx.Response(410, text="channel_is_archived"))[0]
    assert "secret" not in post(httpx.Response(404, text="no route /secret"))[0]


def test_a_long_message_stays_one_message_and_says_that_it_was_cut(post):
    _, [text], _ = post(httpx.Response(200), names=[letter * 3 for letter in "ghijklmnopqrstu"])
    assert len(text) < 4000 and text.endswith(")\nThe report has the rest.")
