"""A chat template's text, and the bounds on what it may spend."""

import datetime
import multiprocessing
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import MappingProxyType

import psutil
import pytest
from transformers.utils.chat_template_utils import render_jinja_template

import tilewright as tw
from tilewright.llm.text import chat_template
from tilewright.llm.text.chat_template import ChatTemplate
from tilewright.llm.text.json_data import JsonCopier

CHAT = [{"role": "system", "content": " Sé <b>bref</b> 🙂\n"}, {"role": "user", "content": "a</think>b", "n": [1, 2.5]}]
LOOPS = "{% for a in range(99999) %}{% for b in range(99999) %}BODY{% endfor %}{% endfor %}"
DOUBLING = "{% set n = namespace(x='ab') %}{% for _ in range(99) %}{% set n.x = STEP %}{% endfor %}"


def render(source, messages=CHAT):
    return ChatTemplate(Path("chat_template.jinja"), source).render(messages, {"bos_token": "<s>"})


def workers():
    return [child for child in psutil.Process().children() if "template_worker" in " ".join(child.cmdline())]


def test_the_features_that_real_templates_use_give_transformers_text():
    source = """{{- bos_token }}{% set state = namespace(last=-1) %}
    {% macro quoted(text, mark='"') %}{{ mark ~ text.split('</think>')[-1].lstrip('\\n') | trim ~ mark }}{% endmacro %}
    {% for message in messages[::-1] if message.content is string %}
        {% if message.role == 'system' %}{% break %}{% endif %}
        {% set state.last = messages | length - loop.index %}
    {% endfor %}
    {% for message in messages %}
        {% generation %}{{ loop.index0 % 2 }}{{ quoted(message['content']) }}{% endgeneration %}
        {{ message | tojson }}{{ message | tojson(indent=2, sort_keys=true) }}{{ message.n }}
    {% endfor %}
    {{ state.last }}{{ strftime_now('%Y') | length }}{{ tools is none }}{{ add_generation_prompt }}"""
    (theirs,), _ = render_jinja_template([CHAT], chat_template=source, add_generation_prompt=True, bos_token="<s>")
    assert render(source) == theirs


@pytest.mark.parametrize(
    "source",
    [
        "{{ 'a' * 10**10 }}",
        "{{ ([0] * 10**9) | length }}",
        "{{ 'a' | center(10**10) }}{{ 'a'.ljust(10**10) }}",
        "{{ '%9999999999d' % 1 }}{{ '{:>9999999999}'.format(1) }}",
        "{{ messages | tojson(indent=10**10) }}",
        DOUBLING.replace("STEP", "n.x ~ n.x"),
        DOUBLING.replace("STEP", "n.x.replace('a', n.x)"),
    ],
)
def test_memory_is_bounded(source):
    with pytest.raises(tw.FileFormatError, match=r"chat_template.jinja: .* stopped: it needed over 1\d\d.* of memory"):
        render(source)


@pytest.mark.parametrize(
    "source",
    [
        LOOPS.replace("BODY", ""),
        "{% macro f(n) %}{% if n %}{{ f(n - 1) }}{{ f(n - 1) }}{% endif %}{% endmacro %}{{ f(60) }}",
        # Each of these spends its time inside one call of Python's.
        "{{ 9 ** (9 ** 9) > 0 }}",
        DOUBLING.replace("STEP", "(n.x, n.x)") + "{{ {n.x: 1} | length }}",
    ],
)
def test_time_is_bounded_on_any_thread(source, monkeypatch):
    render("")
    monkeypatch.setattr(chat_template, "_limits", lambda _: chat_template._Limits(0.1, 1 << 28, 1000))
    with ThreadPoolExecutor(1) as threads, pytest.raises(tw.FileFormatError, match=r"it ran for over \d seconds"):
        threads.submit(render, source).result()
    assert not workers()


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        (LOOPS.replace("BODY", "word " * 100), r"it wrote over 1,0\d\d,\d\d\d characters"),
        ("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "failed: maximum recursion depth"),
        ("{{ range(10**9) | list }}", "failed: Range too big"),
        ("{% include 'config.json' %}", "failed: no loader"),
        ("a" * 1_000_001, "has over 1,000,000 characters"),
    ],
    ids=["output", "recursion", "range", "include", "source"],
)
def test_other_templates_that_are_refused_leave_the_next_one_working(source, cause):
    with pytest.raises(tw.FileFormatError, match=cause):
        render(source)
    assert render("{{ messages[1].role }}") == "user"


def test_the_bounds_grow_with_the_conversation():
    messages = [{"role": "user", "content": "é" * 1000}] * 1500
    assert render("{% for m in messages %}{{ m.content }}{% endfor %}", messages) == "é" * 1_500_000


def test_values_that_are_not_json():
    given = (MappingProxyType({"day": datetime.date(2020, 1, 2), "parts": range(2), "content": "\ud800"}),)
    messages = JsonCopier("this", 10, 10).copy(given)
    assert render("{{ messages[0].values() | join(' ') }}", messages) == "2020-01-02 [0, 1] \ud800"


def test_threads_get_their_own_text_and_leave_one_process():
    with ThreadPoolExecutor(3) as threads:
        texts = threads.map(lambda n: render("{{ messages[0].n }}", [{"n": n}]), range(9))
    assert list(texts) == list("012345678")
    assert len(workers()) == 1


def test_a_process_that_was_ended_is_replaced():
    render("")
    (worker,) = workers()
    worker.kill()
    os.waitid(os.P_PID, worker.pid, os.WEXITED | os.WNOWAIT)
    assert render("{{ bos_token }}") == "<s>"


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_does_not_share_its_parents_process():
    def in_child():
        os._exit(0 if render("{{ 1 + 1 }}") == "2" and len(workers()) == 1 else 1)

    render("")
    before = workers()
    child = multiprocessing.get_context("fork").Process(target=in_child)
    child.start()
    child.join()
    assert child.exitcode == 0
    assert (render("{{ 3 }}"), workers()) == ("3", before)
