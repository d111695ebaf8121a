"""Which fields of a restored pod's answer are compared with the source pod's, and how."""

import json
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from warmpod.linux import atomicfile
from warmpod.snapshot import answers
from warmpod.snapshot.answers import Answers


def completion(number, text="Paris", logprobs=(-0.25, -1.5)):
    choice = {"text": text, "logprobs": {"token_logprobs": list(logprobs)}}
    return json.dumps({"id": f"cmpl-{number}", "created": number, "choices": [choice]})


def stream(number, word="Paris", prefix="data: "):
    events = [json.dumps({"id": number, "text": text}) for text in ("It is", word)]
    return "".join(f"{prefix}{event}\r\n\r\n" for event in [*events, "[DONE]"])


def difference(first, second, later, identity=(), now=()):
    return answers.difference(Answers(first, second, identity=dict(identity)), later, dict(now))


def test_ids_and_times_are_left_out_and_named():
    known = Answers(completion(1), completion(2))

    assert answers.coverage(known) == (2, "id, created")
    assert answers.difference(known, completion(3), {}) == ""


@pytest.mark.parametrize(
    ("later", "words"),
    [
        (completion(3, "Rome"), 'choices[0].text is "Rome" and was "Paris"'),
        (
            completion(3, logprobs=(-0.25, -1.5000001)),
            "choices[0].logprobs.token_logprobs[1] is -1.5000001 and was -1.5",
        ),
        (completion(3, logprobs=(-0.25,)), "token_logprobs is [-0.25] and was [-0.25, -1.5]"),
        (completion(3)[:-1] + ', "error": "no GPU"}', 'error is "no GPU" and was absent'),
        ("", 'choices[0].text is absent and was "Paris"'),
        ("<html>", 'choices[0].text is absent and was "Paris"'),
        (completion(3)[:-2] + ", 5]}", "choices[1] is 5 and was absent"),
    ],
)
def test_difference_names_the_field_and_both_values(later, words):
    assert words in difference(completion(1), completion(2), later)


@pytest.mark.parametrize("prefix", ["data: ", "data:", ""])
def test_each_line_of_a_stream_is_compared_by_its_fields(prefix):
    first, second = stream(1, prefix=prefix), stream(2, prefix=prefix)

    assert difference(first, second, stream(3, prefix=prefix)) == ""
    assert difference(first, second, stream(3, "Rome", prefix)).startswith('line 3.text is "Rome"')


def test_text_is_compared_by_line_and_shown_where_it_differs():
    def text(second, end):
        return f"at 12:00:0{second}\n{'word ' * 50}{end}\n"

    found = difference(text(1, "yes"), text(2, "yes"), text(3, "no"))

    assert found == 'line 2 is "...word word word word no" and was "...word word word word yes"'


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("", ""),
        ("null", "null"),
        ('""', '""'),
        ("\n", "\n"),
        ("{}", "{}"),
        ("[]", "[]"),
        ('{"id": 1}', '{"id": 2}'),
        ("a", "b"),
    ],
)
def test_answers_with_nothing_steady_leave_nothing_to_compare(first, second):
    assert answers.coverage(Answers(first, second)).compared == 0


def test_date_or_minute_that_has_not_changed_yet_may_do_so():
    source = '{"said": "On 2026-12-31 at 23:59, 3"}'

    assert difference(source, source, '{"said": "On 2027-01-01 at 00:00, 3"}') == ""
    assert difference(source, source, '{"said": "On 2026-12-31 at 23:59, 4"}')


def test_numbers_of_a_noisy_vector_do_not_count_for_being_equal_by_chance():
    first, second = ('{"token": 7, "vector": [0.5, 0.%d]}' % digit for digit in (1, 2))  # noqa: UP031

    assert difference(first, second, '{"token": 7, "vector": [0.6, 0.3]}') == ""


def test_keys_that_are_ids_and_lists_that_grow_are_left_out():
    def answer(number):
        return json.dumps({f"request-{number}": "done", "seen": ["x"] * number, "sum": 3})

    assert difference(answer(1), answer(2), answer(3)) == ""


def test_answer_may_name_the_pod_that_gives_it_and_no_other():
    def answer(pod, address):
        return json.dumps({"from": f"{pod} at {address}:80", "model": "llm-10"})

    source, old = answer("llm-1", "10.0.0.1"), {"name": "llm-1", "address": "10.0.0.1"}
    new = {"name": "llm-2", "address": "10.0.0.22"}

    assert difference(source, source, answer("llm-2", "10.0.0.22"), old, new) == ""
    assert "from is" in difference(source, source, answer("llm-3", "10.0.0.22"), old, new)


@pytest.mark.parametrize(
    ("source", "later", "is_same"),
    [("[NaN]", "[NaN]", True), ("[1.0]", "[NaN]", False), ('{"a": 1}', '{"a": true}', False)],
)
def test_values_are_compared_by_their_text(source, later, is_same):
    assert (difference(source, source, later) == "") == is_same


@pytest.mark.parametrize(
    "text",
    [
        "[" * 200 + '"X"' + "]" * 200,
        "[" * 100_000 + '"X"',
        "9" * 5000 + "X",
        json.dumps({"k" * 200_000: ["X"] * 20_000}),
        '"\\ud800 \\u001b[2J X"',
    ],
    ids=range(5),
)
def test_any_answer_within_the_limit_gives_one_short_printable_line(text):
    found = difference(text, text, text.replace("X", "Y"))

    assert difference(text, text, text) == ""
    assert found.isprintable() and 0 < len(found) < 800


values = st.recursive(
    st.none() | st.booleans() | st.integers(0, 3) | st.text("ab", max_size=2),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from("xy"), inner),
    max_leaves=6,
).map(lambda value: json.dumps({"value": value}, sort_keys=True))


@given(values, values)
def test_steady_answer_matches_itself_and_nothing_else(source, later):
    assert (difference(source, source, later) == "") == (source == later)


@given(values, values)
def test_both_of_the_source_pods_answers_match(first, second):
    assert difference(first, second, first) == difference(first, second, second) == ""


def test_stored_answers_open():
    known = atomicfile.read(str(Path(__file__).parent / "samples/answers-1.json"), Answers)

    assert answers.difference(known, '{"pod": "llm-b", "sum": 3}', {"name": "llm-b"}) == ""
    assert answers.difference(known, '{"pod": "llm-b", "sum": 4}', {"name": "llm-b"})
