import re
import threading
from dataclasses import replace
from html.parser import HTMLParser
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from markupsafe import Markup

from baton_bench.greedy import Answer, GreedyComparison, Pair
from baton_bench.outcome import Outcome, Targets
from baton_bench.report import render, render_greedy
from baton_bench.report.axes import axis_over, doubling_axis
from baton_bench.report.figures import figure, share
from baton_bench.result import Machine, Point, Result, Server, Verdict, WorkSource
from baton_bench.scorecard import Price, score
from baton_bench.timeline import timeline
from tests.support import programs

TARGETS, PRICE = Targets(ttft_ms=500, itl_ms=50), Price(2, 3.0)
BREAK_OUT = "\"'></title></style></pre></code></text></svg>--></script>"


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.elements, self._texts = [], []
        self.feed(html)
        self.text = "".join(self._texts)
        self.words = " ".join(" ".join(self._texts).split())

    def handle_starttag(self, tag, attributes):
        self.elements.append((tag, [name for name, _ in attributes]))

    def handle_data(self, data):
        self._texts.append(data)


def point(rate, ttft_s=0.1, text="plain", **fields):
    """Twenty requests of 11 tokens, 20 ms apart, and one that fails."""
    outcomes = [
        Outcome(
            ending="completed",
            due_s=index / rate,
            first_token_s=index / rate + ttft_s,
            ended_s=index / rate + ttft_s + 0.2,
            gaps_s=[0.02] * 10,
            prompt_tokens=1000 if index % 4 else 100,
            output_tokens=11,
        )
        for index in range(20)
    ]
    outcomes.append(Outcome(ending="failed", due_s=0, ended_s=0.1, prompt_tokens=5, error=text))
    return Point(
        label=f"{text} {rate}/s",
        value=rate,
        scorecard=score(outcomes, TARGETS, PRICE),
        verdict=Verdict(text, text, text),
        notes=[text],
        timeline=timeline(outcomes),
        **fields,
    )


def server(text):
    return Server(
        url=text,
        protocol=text,
        model=text,
        revision=text,
        version=text,
        devices=[text],
        placement=text,
        versions={text: text},
    )


def run(text="plain", **fields):
    points = [point(2, text=text), point(8, text=text), point(32, 4.0, text), point(8, 0.3, text, returning=True)]
    usual = Result(
        name=text,
        started_at=text,
        command=text,
        settings={text: text},
        server=server(text),
        client=Machine(system=text, cpu=text, cores=2, memory_bytes=2**33, gpus=[text], versions={text: text}),
        work=WorkSource(name=text, seed=0, trace_sha256=text),
        targets=TARGETS,
        price=PRICE,
        sweep=text,
        points=points,
    )
    return replace(usual, **fields)


def greedy(text):
    pairs = [
        Pair(text, (Answer(text), Answer(text))),
        Pair(text, (Answer(f"{text}1{text}"), Answer(f"{text}2{text}"))),
        Pair(text, (Answer(text, error=text), Answer(""))),
    ]
    return GreedyComparison((server(text), server(text)), pairs)


# Each with the given text in every field that can hold any.
PAGES = {
    "one run": lambda text: render([run(text, stopped_early=text, simulated=True)]),
    "two runs": lambda text: render([run(text), run(text)]),
    "greedy": lambda text: render_greedy(greedy(text)),
}


@pytest.mark.parametrize("page", PAGES)
def test_text_stays_text(page):
    hostile = f"{BREAK_OUT}<script>alert(1)</script><img src=x onerror=alert(1)>{{{{ 7 * 7 }}}}&lt;%s"
    plain, attacked = Page(PAGES[page]("TEXT")), Page(PAGES[page](hostile))
    assert attacked.elements == plain.elements
    assert attacked.text == plain.text.replace("TEXT", hostile)


@pytest.mark.parametrize("page", PAGES)
def test_a_page_needs_nothing_else(page):
    html = PAGES[page]("plain")
    assert not {name for _, names in Page(html).elements for name in names} & {"src", "href"}
    assert not re.search(r"<script|url\(|@import", html)
    assert "default-src 'none'" in html


def test_what_cannot_be_shown_is_spelt_out():
    html = render([run("a\0\x1b\u202e\udcffé")]).encode().decode()
    assert r"a\x00\x1b\u202e\udcffé" in html


def test_a_sweep_leads_with_its_highest_goodput():
    words = Page(render([run()])).words
    assert "The highest goodput was at plain 8/s" in words
    assert f"Goodput {20 / (19 / 8 + 0.3):.2f} requests/s" in words
    assert "Accepted 95% of 21 requests" in words
    assert "1 failed" in words
    assert re.search(r"plain 32/s [\d. ]+ ▲ 4,000 20.0 0 1 0% plain", words)
    assert "going up coming back" in words
    assert "simulated" not in words.lower()


def test_a_sweep_names_what_ends_it():
    points = [replace(point(8), verdict=Verdict("none", "", "")), point(32, 4.0, "sequence cap")]
    assert "Beyond it, at sequence cap 32/s : Bottleneck: sequence cap." in Page(render([run(points=points)])).words


def test_a_scorecard():
    words = Page(render([run(points=[point(8)], sweep=None)])).words
    assert "First token 100 100 100 100 100 500 20 Token gap 20.0" in words
    assert "Queue unknown" in words
    assert "Preemptions unknown Peak memory, GiB unknown" in words
    assert f"Cost per accepted response {2 * 3.0 * (19 / 8 + 0.3) / 3600 / 20:.6f}" in words
    assert "33–128 5 100% 100" in words
    assert "513–2,048 15 100% 100" in words


def test_a_line_is_drawn_where_its_values_are():
    figure = render([run(points=[point(2, 0.1), point(8, 0.3), point(32, 0.5)])]).split("<figcaption>First token p95")[
        1
    ]
    (x1, y1), (x2, y2), (x3, y3) = [map(float, xy) for xy in re.findall(r'cx="(.*?)" cy="(.*?)"', figure)[:3]]
    assert x2 - x1 == pytest.approx(x3 - x2, abs=0.2) != 0  # doublings are evenly spaced
    assert y1 - y2 == pytest.approx(y2 - y3, abs=0.2)
    assert y1 > y3 == float(re.search(r'class="target" d="M\d+ (.*?)H', figure)[1])


def test_runs_side_by_side():
    before, after = run(name="old", points=[point(8, 0.1)]), run(name="new", points=[point(8, 0.3)], simulated=True)
    words = Page(render([before, after])).words
    assert "old vs new (simulated)" in words
    assert "Simulated. The figures of new come from a model" in words
    assert "First token p95, ms 100 worse, 3.00× 300" in words
    assert "Not like for like" not in words
    other = replace(after, targets=Targets(), settings={"prompt_scale": 2})
    words = Page(render([before, other])).words
    assert re.search(r"differ in --ttft-slo-ms \(\d+, unset\); --itl-slo-ms .*; --prompt-scale \(unset, 2\)\.", words)


def test_a_simulated_run_is_marked_on_every_chart():
    captions = re.findall("<figcaption>.*?</figcaption>", render([run(simulated=True)]))
    assert captions
    assert all("simulated" in caption for caption in captions)


def test_runs_without_figures():
    empty = replace(point(1), scorecard=score([], TARGETS, PRICE), timeline=[], value=None)
    results = [run(points=[], stopped_early="interrupted"), run(points=[empty]), run(points=[empty] * 2)]
    for shown in (results, *([result] for result in results)):
        words = Page(render(shown)).words
        assert "Nothing was measured" in words or "First token p95 unknown" in words
        assert not re.search(r"\b(None|nan)\b", words)


def test_greedy_outputs_are_marked_from_where_they_part():
    html = render_greedy(greedy("ab"))
    assert "The same 1 of 3 prompts Different 1 of 3 prompts Failed 1 of 3 prompts" in Page(html).words
    assert "ab<mark>1ab</mark>" in html
    assert "ab<mark>2ab</mark>" in html


@settings(derandomize=True)
@given(st.lists(st.just(0) | st.floats(1e-9, 1e12), min_size=1, max_size=12))
def test_an_axis_holds_its_values_with_few_ticks(values):
    for axis in (axis_over(values), axis_over(values, may_be_logarithmic=True), doubling_axis(values)):
        assert 2 <= len(axis.ticks) <= 11
        assert all(-1e-9 <= axis.place(value) <= 1 + 1e-9 for value in values)


def test_rounding_hides_nothing():
    assert [figure(value) for value in (0.0, 0.000123456, 12.345, 1234.5678, 7)] == [
        "0",
        "0.000123",
        "12.3",
        "1,235",
        "7",
    ]
    assert [share(part, 1000) for part in (0, 1, 999, 1000)] == ["0%", "<1%", ">99%", "100%"]


@pytest.fixture
def listener():
    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            listener.paths.append(self.path)
            self.send_error(404)

    with HTTPServer(("127.0.0.1", 0), Handler) as listener:
        listener.paths = []
        threading.Thread(target=listener.serve_forever, daemon=True).start()
        yield listener
        listener.shutdown()


@pytest.mark.interop
@pytest.mark.parametrize("page", PAGES)
def test_text_stays_text_in_chromium(page, listener, tmp_path):
    def loaded(html):
        (tmp_path / "page.html").write_text(html)
        quiet = ("--disable-background-networking", "--disable-component-update", "--no-first-run", "--no-proxy-server")
        local = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
        flags = ("--headless", "--no-sandbox", *quiet, local, f"--user-data-dir={tmp_path / 'profile'}", "--dump-dom")
        return programs.run("chromium", *flags, (tmp_path / "page.html").as_uri()).stdout

    def without_policy(html):
        return html.replace("Content-Security-Policy", "none")

    script = "document.documentElement.id=`r`+`an`"
    hostile = f"{BREAK_OUT}<script>{script}</script><img src=http://127.0.0.1:{listener.server_port}/{page[:3]}>"
    escaped = PAGES[page](hostile)
    unescaped = escaped.replace(Markup.escape(hostile), hostile)

    # Escaping is enough alone, and so is the page's policy.
    plain, attacked = (Page(loaded(without_policy(html))) for html in (PAGES[page]("TEXT"), escaped))
    assert attacked.elements == plain.elements
    assert attacked.text == plain.text.replace("TEXT", hostile)
    assert 'id="ran"' not in loaded(unescaped)
    assert not listener.paths

    # With neither, this text does run and does call out.
    assert 'id="ran"' in loaded(without_policy(unescaped))
    assert listener.paths
