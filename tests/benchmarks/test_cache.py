"""The cache of builds and model files."""

from pathlib import Path

import pytest

from benchmarks.cache import cached


def test_only_a_finished_file_is_kept(tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))

    def interrupted(path: Path) -> None:
        path.write_text("half")
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        cached("file", interrupted)
    assert not list((tmp_path / "stretto-bench").iterdir())
    assert cached("file", lambda path: path.write_text("whole")).read_text() == "whole"
    assert cached("file", lambda path: path.write_text("again")).read_text() == "whole"
