import pytest

from vrepro.diagnose import diagnose_bytes
from vrepro.text import decode_text

ERROR = 'Traceback (most recent call last):\n  File "a.py", line 1, in <module>\nValueError: größe\n'


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
@pytest.mark.parametrize("start", ["", "█▄ ─ 一些 中文\n"])
def test_files_and_logs_read_the_same_in_every_encoding(encoding, start):
    data = (start + ERROR).encode(encoding)
    assert decode_text(data) == start + ERROR
    assert "größe" in diagnose_bytes(data, failed=True).cause.title


@pytest.mark.parametrize("count", [1, 3, 301, 4096])
def test_a_log_that_was_truncated_in_place_starts_with_nuls_and_is_still_utf_8(count):
    assert "größe" in diagnose_bytes(bytes(count) + ERROR.encode(), failed=True).cause.title


def test_what_is_no_utf_8_is_windows_1252():
    assert decode_text("größe – 1".encode("cp1252")) == "größe – 1"
