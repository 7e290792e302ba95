import json
from urllib.parse import quote

import pytest

from tests.harness.diagnose import logs
from vrepro.diagnose import diagnose_bytes
from vrepro.redaction import is_secret_name, redact

VALUE = "Made0Up1For2This3Test4"


@pytest.mark.parametrize(
    "name",
    [
        "HF_TOKEN",
        "api-key",
        "hf-token",
        "AWS_SECRET_ACCESS_KEY",
        "AWS_ACCESS_KEY_ID",
        "apiKey",
        "PGPASSWORD",
        "GH_PAT",
    ],
)
def test_secret_names(name):
    assert is_secret_name(name)


@pytest.mark.parametrize(
    "name",
    [
        *(
            "max-num-batched-tokens",
            "tokenizer",
            "TOKENIZERS_PARALLELISM",
            "ssl-keyfile",
            "HF_TOKEN_PATH",
            "key",
        ),
        *(
            "eos_token",
            "allow-credentials",
            "VLLM_FP8_PER_TOKEN",
            "HF_HUB_DISABLE_IMPLICIT_TOKEN",
            "long-prefill-token-threshold",
            "",
        ),
    ],
)
def test_plain_names(name):
    assert not is_secret_name(name)


@pytest.mark.parametrize(
    "text",
    [
        "got hf_{} here",
        "sk-{}",
        "ghp_{}",
        "export HF_TOKEN={} A=1",
        'MY_PASSWORD="a {}"',
        "--api-key {} --port 1",
        "{{'api_key': ['{0}', '{0}x'], 'port': 1}}",
        '{{\\"hf_token\\": \\"{}\\"}}',
        "https://me:{}@host/repo",
        "Authorization: Bearer {}",
        "https://host/f?token={}&a=1",
        "{{'Authorization': 'Token {}'}}",
        "authorization: ApiKey {}",
        "headers={{\\'api_key\\': \\'{}\\'}}",
        "assert 'a\\nhf_{}' == ''",
        "['vllm', '--api-key', '{}']",
        "os.environ['HF_TOKEN'] = '{}'",
        "İstanbul API_KEY: {}",
    ],
)
def test_a_secret_is_removed_once(text):
    redacted = redact(text.format(VALUE))
    assert VALUE not in redacted
    assert redact(redacted) == redacted


@pytest.mark.parametrize(
    "text",
    [
        "hf_raise_for_status(hf_overrides) task-specific-configuration-file",
        "max_tokens=16, eos_token='</s>', api_key=None, HF_TOKEN=$HF_TOKEN",
        "Authorization: header missing; unset ['HF_TOKEN', 'HF_HOME']",
        "unexpected token: foo; the key is missing; http://host:80/a@b",
    ],
)
def test_plain_text_is_kept(text):
    assert redact(text) == text


def test_known_values_go_longest_first():
    assert redact("a hunter2 b hunter2x 1", ["hunter2", "hunter2x", "1", ""]) == "a [redacted] b [redacted] 1"


@pytest.mark.parametrize("escaped", [repr, ascii, json.dumps, quote, lambda value: repr(repr(value))])
def test_a_known_value_goes_however_it_is_escaped(escaped):
    assert "swordfish" not in redact(escaped(value := "swordfish\\ä'\"/9"), [value])


def test_a_known_value_goes_where_pytest_has_shortened_it():
    assert redact(f"assert '{VALUE[:9]}...{VALUE[-9:]}'", [VALUE]) == "assert '[redacted]...[redacted]'"


def test_titles_and_excerpts_hold_no_secret_or_control_code():
    cause = diagnose_bytes(logs.in_worker(f"ValueError: \x1b]0;x\x07bad \x08hf_{VALUE}\x9b").encode()).cause
    assert cause.title.startswith("ValueError: bad [redacted] (in")
    assert cause.excerpt.endswith("ValueError: bad [redacted]")
