"""The figures: the culprit stands out at any size, and no text is clipped or covered."""

from functools import cache

import numpy as np
import pytest
from matplotlib import pyplot
from matplotlib.colors import to_hex

import ncclwatch
from ncclwatch import plots
from ncclwatch.views.palette import CULPRIT, UNFINISHED, WAITED
from tests.gallery import FAULTS, HANG_SECONDS, STEP, culprits_of, faulty_job
from tests.harness import REPOSITORY
from tests.looking import PLOTS, check_legible, check_views
from tests.synthetic import Script, stack_at


@cache
def verdict_on(fault, size):
    return ncclwatch.analyze(
        faulty_job(fault, size, steps=24 if fault == "slow" or size < 9 else 8)
    )


@pytest.fixture(autouse=True)
def closed_figures():
    yield
    pyplot.close("all")


def row_names(ax):
    return [label.get_text() for label in ax.get_yticklabels()]


def bars(ax, color, row):
    """Where each bar of a colour begins and ends, in seconds."""
    paths = (
        path.vertices
        for collection in ax.collections
        if to_hex(collection.get_facecolor()[0]).upper() == color
        for path in collection.get_paths()
    )
    return np.array([(v[:, 0].min(), v[:, 0].max()) for v in paths if round(v[0, 1]) == row])


@pytest.mark.parametrize("size", [4, 4096])
@pytest.mark.parametrize("fault", FAULTS)
def test_each_figure_marks_exactly_the_culprits(fault, size):
    verdict = verdict_on(fault, size)
    assert (verdict.kind, verdict.culprits) == (fault, culprits_of(fault, size))
    for plot in PLOTS:
        texts = check_legible(plot(verdict))
        marked = {text.partition("\n")[0] for text in texts if text.startswith("▶")}
        expected = {f"▶ rank {rank}" for rank in verdict.culprits}
        assert marked == expected or (plot is plots.alignment and marked and marked < expected)


def test_a_long_wait_leaves_the_last_steps_readable():
    ax = plots.timeline(verdict_on("straggler", 4))
    ax.figure.canvas.draw()
    steps = bars(ax, WAITED, row=2)
    pixels = np.diff(ax.transData.transform([(t, 0) for t in steps[1:].ravel()])[:, 0])[::2]
    assert len(steps) >= 10
    assert pixels.min() >= 3
    edge = ax.get_xlim()[1]
    assert edge == pytest.approx(HANG_SECONDS, abs=1)
    assert bars(ax, CULPRIT, row=2).tolist() == [[steps[-1, 1], edge]]
    assert [bars(ax, UNFINISHED, row)[-1, 1] for row in (0, 1, 3)] == [edge] * 3
    texts = check_legible(ax)
    assert {"stuck at train.py:77 ask_reward_server", "step=23", "stack sample"} <= set(texts)


def test_clocks_are_aligned_from_the_calls():
    verdict = verdict_on("straggler", 4)
    assert verdict.job.ranks[2].started_at - verdict.job.ranks[0].started_at > 30
    ax = plots.timeline(verdict, group="mesh_dp")
    assert bars(ax, WAITED, row=0)[-3:, 1] == pytest.approx(
        bars(ax, WAITED, row=2)[-3:, 1], abs=1e-3
    )


def test_filters_by_rank_group_and_time():
    verdict = verdict_on("slow", 4096)
    assert row_names(plots.timeline(verdict, ranks=[7, 2560])) == ["rank 7", "▶ rank 2560"]
    group = verdict.job.ranks[9].calls[0].group
    ax = plots.timeline(verdict, group=group, start=-2, end=-1)
    assert row_names(ax) == [f"rank {rank}" for rank in range(8, 16)]
    assert (ax.get_xlim(), len(bars(ax, WAITED, row=0))) == ((-2, -1), 2)
    assert "#3" in check_legible(plots.alignment(verdict, group="mesh_dp", around=3))


@pytest.mark.parametrize(
    ("options", "says"),
    [
        ({"ranks": [4]}, "from 0 to 3"),
        ({"group": "nope"}, "the job has default_pg, mesh_tp, mesh_dp"),
        ({"start": 2, "end": 1}, "before"),
    ],
)
def test_a_bad_filter_is_named(options, says):
    with pytest.raises(ValueError, match=says):
        plots.timeline(verdict_on("slow", 4), **options)


def test_given_axes_are_drawn_on_from_a_verdict_a_job_or_a_path():
    path = REPOSITORY / "tests/traces/format-1"
    for evidence in (path, ncclwatch.load(path), ncclwatch.analyze(path)):
        _, axes = pyplot.subplots(4, figsize=(11, 14), layout="constrained")
        assert [plot(evidence, ax=ax) for plot, ax in zip(PLOTS, axes, strict=True)] == list(axes)
        assert check_legible(axes[0]).count("Rank 0 held up 2 ranks (straggler)") == 4


def test_the_heat_map_is_darkest_for_the_slow_rank_and_half_so_for_its_partner():
    ax = plots.lateness(verdict_on("slow", 4))
    milliseconds = np.nanmean(ax.images[0].get_array(), axis=1)
    assert list(milliseconds) == pytest.approx([0, 0, 1000 * STEP, 500 * STEP], abs=8)


def test_the_grid_shows_what_differs():
    script = Script(4).warm_up()
    script.together("all_reduce", script.world, 50, but=[1], numel=8)
    script[1].call("all_reduce", script.world, 50, numel=9)
    texts = check_legible(plots.alignment(script.job()))
    assert (texts.count("all_reduce\nsize 8"), texts.count("all_reduce\nsize 9")) == (3, 1)


@pytest.mark.parametrize("size", [5, 6, 7, 300])
def test_a_cycle_of_any_length_is_legible(size):
    script = Script(size).warm_up()
    for process in script:
        process.call("recv", script.world, 50, peer=(process.rank + 1) % size)
    check_views(ncclwatch.analyze(script.job()))


def test_a_long_pipeline_folds_without_hiding_its_culprit():
    script = Script(300).warm_up()
    for process in script[:-1]:
        process.call("recv", script.world, 50, peer=process.rank + 1)
    verdict = ncclwatch.analyze(script.job(without=[7]))
    assert "▶ rank 299" in row_names(plots.timeline(verdict))
    assert "each other" not in verdict.to_html()
    check_views(verdict)


def test_a_users_text_is_no_formula():
    script = Script(2).warm_up()
    script[0].call("barrier", script.world, 50)
    script[1].seen_at(99, stack_at("$\\nope{$ \x1b" + "x" * 300))
    check_views(ncclwatch.analyze(script.job()))


@pytest.mark.parametrize(
    "log", sorted((REPOSITORY / "tests/logs").glob("*.log"))[::3], ids=lambda p: p.stem
)
def test_a_log_can_be_drawn(log):
    check_views(ncclwatch.analyze(log))


def stuck_ranks(size, place_of):
    script = Script(size).warm_up()
    script.together("barrier", script.world, 50, but=place_of)
    for rank, place in place_of.items():
        script[rank].seen_at(99, stack_at(place, len(place)))
    return ncclwatch.analyze(script.job())


def test_a_row_says_only_what_holds_for_all_of_it():
    places = {rank: "save" if rank == 8 else "next_batch" for rank in range(8, 24)}
    texts = check_legible(plots.timeline(stuck_ranks(64, places)))
    assert {"▶ rank 8", "stuck at train.py:4 save", "▶ 15 ranks: 9-23"} <= set(texts)
    texts = check_legible(plots.timeline(stuck_ranks(64, {n: "f" * n for n in range(1, 41)})))
    assert {"▶ 40 ranks: 1-40", "stuck at various places"} <= set(texts)


def test_a_shortened_name_holds_no_other_rank():
    verdict = stuck_ranks(2400, dict.fromkeys(range(1, 2400, 2), "load"))
    assert "▶ 1,200 ranks: 1, 3, 5, 7, …" in row_names(plots.timeline(verdict))


def test_the_sides_of_a_tie_stay_apart():
    log = REPOSITORY / "tests/logs/size-mismatch-two-rank-tie.log"
    boxes = [text for text in check_legible(plots.wait_graph(log)) if text.startswith("rank")]
    assert [box.split("\n")[0] for box in boxes] == ["rank 0", "rank 1"]


def test_lateness_is_averaged_over_calls():
    script = Script(2)
    for step in range(100):
        at = step + 100 * (step > 50)
        script[0].call("barrier", script.world, at, at + 0.5 + 100 * (step == 50))
        script[1].call(
            "barrier", script.world, at + 100 * (step == 50), at + 0.5 + 100 * (step == 50)
        )
    assert any(
        text.startswith("1,000.0 ms") for text in check_legible(plots.lateness(script.job(300)))
    )


def test_plain_axes_get_room_for_the_legend():
    check_legible(
        plots.timeline(verdict_on("straggler", 4), pyplot.subplots()[1], ranks=np.int64(2))
    )
