"""The inputs and reports of the benchmarks of adapters, encoder-decoder and recurrent models."""

from benchmarks.adapters import ADAPTED, BASE, adapters_table
from benchmarks.command import STRETTO
from benchmarks.ct2.peer import LIBRARIES, settings_to_try
from benchmarks.encoder_decoder import PEER, comparison_table
from benchmarks.recurrent import Memory, growth_table
from benchmarks.rounds import Run
from benchmarks.timing import Timing
from benchmarks.workloads import WORKLOADS, Workload, make_requests, with_adapters


def runs(seconds: dict[str, list[float]]) -> list[Run]:
    return [Run(side, "x", 0, Timing(s, 10, 0, 100)) for side in seconds for s in seconds[side]]


def rows(table: str) -> list[list[str]]:
    return [[cell.strip() for cell in x.strip("|").split("|")] for x in table.splitlines()[2:]]


def test_adapters_are_dealt_in_turn_to_the_same_requests() -> None:
    base = make_requests(WORKLOADS["crowd"], seed=0)
    adapted = with_adapters(base, ["a", "b"])
    assert [each.adapter for each in adapted] == ["a", "b"] * 16
    assert with_adapters(adapted, []) == base


def test_adapters_are_held_to_a_share_of_the_base_throughput() -> None:
    kept, lost = runs({BASE: [1, 9, 2], ADAPTED: [2.2]}), runs({BASE: [2], ADAPTED: [4]})
    assert rows(adapters_table({"q8": kept, "q4": lost})) == [
        ["q8", "50", "45", "0.91", "0.8", "yes"],
        ["q4", "50", "25", "0.50", "0.8", "NO"],
    ]


def test_being_slower_than_ctranslate2_misses_the_target() -> None:
    key = (Workload("batch", 16, 16, 0, 64, 32), "q8")
    [row] = rows(comparison_table({key: runs({STRETTO: [4], PEER: [3]})}))
    assert row == ["16", "q8", "4.00", "3.00", "0.75", "1.0", "NO", "`x`"]


def test_every_setting_of_ctranslate2_has_the_same_threads() -> None:
    settings = settings_to_try(4, 16, list(LIBRARIES)).values()
    assert {each.inter_threads * each.intra_threads for each in settings} == {4}
    assert {each.max_batch_size for each in settings} == {16, 4, 2}


def test_time_may_differ_by_noise_but_held_state_may_not_grow_at_all() -> None:
    table = growth_table([1000, 10_000], [5.0, 5.1], [Memory(1000, 1000), Memory(1001, 1100)])
    assert [row[-1] for row in rows(table)] == ["yes", "NO", "NO"]
