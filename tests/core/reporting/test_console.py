import json
import unicodedata

from hypothesis import given
from hypothesis import strategies as st

from deixis_core.reporting import console

NAME = "cat\x1b]0;title\x07\x9b2J\r\u202egpj.png"
ESCAPED_NAME = r"cat\u001b]0;title\u0007\u009b2J\u000d\u202egpj.png"


def test_every_output_function_escapes_control_characters(capsys, monkeypatch):
    monkeypatch.setattr(console, "_LOG_INTERVAL_SECONDS", -1)
    console.log_info(NAME)
    console.log_skipped_once(NAME)
    with console.show_progress(NAME, 2) as advance:
        advance(note=NAME)
    console.print_result(NAME)
    console.print_tables([[[NAME, "AP"], [NAME, "1"]]])
    stdout, stderr = capsys.readouterr()
    assert (stdout.count(ESCAPED_NAME), stderr.count(ESCAPED_NAME)) == (3, 4)


@given(st.text(st.characters(max_codepoint=0xFF) | st.characters(exclude_categories=["Cs"])))
def test_escaping_removes_controls_and_preserves_json(text):
    escaped = console.escape_control_characters(text)
    assert {character for character in escaped if unicodedata.category(character) == "Cc"} <= {"\n", "\t"}
    assert json.loads(console.escape_control_characters(json.dumps(text, ensure_ascii=False))) == text


def test_remaining_time_does_not_extrapolate_setup_work(capsys, monkeypatch):
    """Each of 100 units takes 6 s, and each of the first 10 also takes 60 s of setup."""
    completed = 0
    monkeypatch.setattr(console.time, "monotonic", lambda: 6 * completed + 60 * min(completed, 10))
    with console.show_progress("Run", 100, estimate_setup=lambda: (60 * completed, 60 * (10 - completed))) as advance:
        for _ in range(5):
            completed += 1
            advance()
    assert capsys.readouterr().err.splitlines()[-1] == f"Run 5/100  {(95 * 6 + 5 * 60) / 60} min left"
