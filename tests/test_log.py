import pytest

from shardwright.log import progress


@pytest.mark.parametrize(("is_main", "delay", "shown"), [(True, 0, True), (False, 0, False), (True, 60, False)])
def test_only_long_work_shows_a_bar_and_only_on_the_main_rank(capsys, is_main, delay, shown):
    with progress("loading weights", 10, is_main, delay) as advance:
        advance(10)
    assert ("loading weights" in capsys.readouterr().err) == shown
