"""The HTML report, in a real browser."""

import shutil

import pytest
from playwright.sync_api import sync_playwright

import ncclwatch
from ncclwatch.cli.main import main
from ncclwatch.model.process import Ending
from tests.gallery import faulty_job
from tests.harness import REPOSITORY
from tests.synthetic import Script, stack_at

ATTACK = "</script><img src=x onerror=alert(1)><!--\x1b[2J\udc80{{7*7}}"


@pytest.fixture(scope="module")
def browser():
    program = shutil.which("chromium") or shutil.which("chromium-browser")
    if program is None:
        pytest.skip("needs chromium on PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program)


@pytest.fixture
def opened(browser):
    """Open a file. It must ask for nothing else, and raise no error."""
    page, troubles = browser.new_page(), []
    for event in ("pageerror", "console", "dialog"):
        page.on(event, troubles.append)
    page.on("request", lambda request: request.is_navigation_request() or troubles.append(request))
    yield lambda path: page.goto(path.as_uri()) and page
    page.close()
    assert troubles == []


def span_of(page):
    svg = page.locator("#timeline")
    return [float(svg.get_attribute(f"data-{edge}")) for edge in ("start", "end")]


def test_a_real_hang_is_told_first_and_can_be_explored(opened, tmp_path, capsys):
    report = tmp_path / "new folder/report.html"
    assert main(["analyze", str(REPOSITORY / "tests/traces/format-1"), "--html", str(report)]) == 1
    assert "report.html" in capsys.readouterr().err
    page = opened(report)
    text = page.inner_text("body")
    order = [
        "Rank 0 held up 2 ranks",
        "Next:",
        "Timeline",
        "Who waits",
        "Stacks",
        "Ranks and hosts",
    ]
    assert sorted(order, key=text.index) == order
    assert page.locator("#stacks .culprit").inner_text().endswith("generate")
    assert page.locator("#ranks tr.culprit td").all_inner_texts()[:2] == ["0", "node0"]

    wait = page.locator("rect.style1").first
    wait.hover()
    assert "broadcast #4 on rank 1\ndefault_pg, root 0, 112 x int64" in page.inner_text("#tooltip")
    wait.click()
    page.mouse.move(0, 0)
    assert "share_completions" in page.inner_text("#details")
    assert page.locator("#tooltip").is_hidden()

    whole, call = span_of(page), page.locator('rect.style0[data-span="1 2"]')
    page.click("#zoom-in")
    zoomed, width = span_of(page), call.bounding_box()["width"]
    assert whole[0] < zoomed[0] < zoomed[1] < whole[1]
    call.hover()
    page.mouse.wheel(0, -300)
    page.locator(f'#timeline:not([data-start="{zoomed[0]}"])').wait_for()
    assert call.bounding_box()["width"] > 1.5 * width
    before = span_of(page)
    page.mouse.down()
    page.mouse.move(0, page.locator("#timeline").bounding_box()["y"] + 30, steps=8)
    page.mouse.up()
    assert span_of(page)[0] > before[0]
    page.click("#incident")
    assert span_of(page) == whole


def test_a_large_job_makes_a_small_page_that_shows_its_culprit(opened, tmp_path):
    job = faulty_job("straggler", 4096, steps=4)
    for rank in job.ranks.values():
        rank.host = f"a-host-of-its-own-{rank.rank}.cluster.example"
    (report := tmp_path / "report.html").write_text(ncclwatch.analyze(job).to_html())
    assert report.stat().st_size < 5e6
    page = opened(report)
    blamed = page.locator("#timeline text.culprit").all_text_contents()
    assert blamed == ["▶ rank 2560", "stuck at train.py:77 ask_reward_server"]
    assert page.locator("#ranks tbody tr").count() == 4096


def test_calls_that_all_differ_stay_within_the_size():
    script = Script(24)
    for step in range(1200):
        for process in script:
            stack = stack_at(f"{process.rank}-{step}" + "é" * 200)
            process.call("all_reduce", script.world, step / 100, step / 100 + 0.001, stack=stack)
    assert len(ncclwatch.analyze(script.job()).to_html().encode()) < 5e6


def test_other_peoples_text_stays_text(opened, tmp_path):
    script = Script(3).warm_up()
    group = script.group(range(3), ATTACK)
    script.together("all_reduce", group, 50, but=[1], stack=stack_at(ATTACK))
    for process in script:
        process.host = ATTACK
        process.fields["label_changes"] = {1: (process.clock(49), {ATTACK: ATTACK})}
    script[1].fields["ending"] = Ending(script[1].clock(51), f"Error: {ATTACK}", stack_at(ATTACK))
    job = script.job()
    job.path = tmp_path / ATTACK
    verdict = ncclwatch.analyze(job)
    (report := tmp_path / "report.html").write_text(verdict.to_html())
    page = opened(report)
    page.locator("rect.style1").first.click()
    assert page.locator("img").count() == 0
    for part in (".verdict", "#details", "#chain", "#stacks", "#ranks"):
        assert r"<img src=x onerror=alert(1)><!--\x1b[2J\udc80{{7*7}}" in page.inner_text(part)
    assert "<img" not in verdict._repr_html_()


@pytest.mark.parametrize("option", ["--html", "--perfetto"])
def test_an_output_that_cannot_or_must_not_be_written_is_named(tmp_path, capsys, option):
    log = shutil.copy(REPOSITORY / "tests/logs/silent-rank0-hard-wrapped.log", tmp_path / "job.log")
    before = log.read_bytes()
    assert [main(["analyze", str(log), option, str(to)]) for to in (log, tmp_path)] == [2, 2]
    first, second = capsys.readouterr().err.splitlines()
    assert ("part of the input" in first, "Is a directory" in second) == (True, True)
    assert log.read_bytes() == before
