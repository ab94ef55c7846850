"""An adapter's folder is read once for each state of its files."""

import os

import pytest

from stretto import LoRARequest, RequestError
from stretto.front import adapters
from stretto.front.adapters import AdapterChecker
from stretto.loading.adapter import read_adapter
from tests.peft_folders import adaptable, save_adapter
from tests.server.harness import wait_for


@pytest.fixture
def reads(monkeypatch):
    """The folders that have been read, in order."""
    folders = []

    def read_and_note(folder, modules):
        folders.append(folder)
        return read_adapter(folder, modules)

    monkeypatch.setattr(adapters, "read_adapter", read_and_note)
    return folders


def save_and_let_settle(folder, seed=0):
    save_adapter(folder, seed)
    wait_for(lambda: adapters._version(folder))
    return LoRARequest("name", 1, folder)


def test_a_folder_is_read_again_only_once_it_has_changed(tmp_path, reads):
    checker, request = AdapterChecker(adaptable(), {}), save_and_let_settle(tmp_path)
    first = checker.find(request)
    assert checker.find(LoRARequest("another name", 2, str(tmp_path))) == first
    assert len(reads) == 1

    # In place, with the same size and time, as `cp -p` would leave it.
    path = tmp_path / "adapter_model.safetensors"
    before = path.stat()
    path.write_bytes(path.read_bytes()[:-4] + bytes(4))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    wait_for(lambda: adapters._version(tmp_path))
    assert (
        checker.find(request).digest == read_adapter(tmp_path, adaptable()).digest != first.digest
    )


def test_files_too_new_for_their_times_to_be_trusted_are_not_remembered(
    tmp_path, reads, monkeypatch
):
    checker, request = AdapterChecker(adaptable(), {}), save_and_let_settle(tmp_path)
    written_at_s = (tmp_path / "adapter_config.json").stat().st_ctime
    monkeypatch.setattr(adapters.time, "time", lambda: written_at_s)
    assert checker.find(request) == checker.find(request)
    assert len(reads) == 2


def test_the_oldest_folder_is_forgotten_first(tmp_path, reads, monkeypatch):
    monkeypatch.setattr(adapters, "_REMEMBERED", 2)
    checker = AdapterChecker(adaptable(), {})
    a, b, c = (save_and_let_settle(tmp_path / name) for name in "abc")
    for request in (a, b, c, b, a):
        checker.find(request)
    assert [folder.name for folder in reads] == list("abca")


def test_a_relative_path_is_made_absolute_for_the_worker(tmp_path, monkeypatch):
    save_adapter(tmp_path / "a")
    monkeypatch.chdir(tmp_path)
    checker = AdapterChecker(adaptable(), {"named": "a"})
    assert checker.find(LoRARequest("", 0, "a")).folder == str(tmp_path / "a")
    monkeypatch.chdir("a")
    assert checker.find("named").folder == str(tmp_path / "a")


@pytest.mark.parametrize(
    "asked", ["unknown", 5, *(LoRARequest("a", 1, path) for path in ("absent", "\0", "a" * 5000))]
)
def test_anything_else_refuses_the_request(asked):
    with pytest.raises(RequestError) as caught:
        AdapterChecker(adaptable(), {}).find(asked)
    assert caught.value.param == "lora_request"
