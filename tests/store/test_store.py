import errno
import json
import logging
import os
import random
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest.mock import Mock

import huggingface_hub
import pytest

from oxjax.errors import Cancelled, Changed, Missing, Unreachable, UserError
from oxjax.hub import require_token
from oxjax.storage.store import FolderStore, HubStore, files_in
from tests.hub_server import QUOTA_REACHED, READ_TOKEN, SIGNATURE, TOKEN, XET_TOKEN, both_transports, sha256

WEIGHTS = random.Random(0).randbytes(300_000)


@pytest.fixture
def remote(hub):
    store = HubStore("me/work", retry_timeout=30)
    store.create()
    return store


@pytest.fixture
def local(tmp_path):
    store = FolderStore(tmp_path / "shared folder")
    store.create()
    return store


@pytest.fixture(params=["local", "remote"])
def store(request):
    return request.getfixturevalue(request.param)


def contents(store):
    view = store.view()
    return {name: view.read(name) for name in view.files if name != ".gitattributes"}


def test_a_folder_goes_up_replaces_its_predecessor_and_comes_back(store, tmp_path):
    (tmp_path / "up" / "d é").mkdir(parents=True)
    files = {"d é/w.safetensors": WEIGHTS, "a#?.json": b"{}", "empty": b""}
    for name, data in files.items():
        (tmp_path / "up" / name).write_bytes(data)
    store.commit({"last/old": b"1", "last/empty": b"2", "lasting": b"3"}, message="First")
    store.commit(files_in(tmp_path / "up", "last"), delete=["last", "absent"], message="Second")
    store.create()  # A second time changes nothing.
    store.squash()
    down = store.view().download_folder("last", tmp_path / "down")
    assert {name: path.read_bytes() for name, path in files_in(down).items()} == files
    assert (store.sent, store.received) == (len(WEIGHTS) + 5, len(WEIGHTS) + 2)
    assert store.view().read("lasting") == b"3"
    with pytest.raises(Missing):
        store.view().read("last/old")
    with pytest.raises(Missing):
        store.view().download_folder("absent", tmp_path / "down")
    with pytest.raises(UserError, match="larger"):
        store.view().read("last/d é/w.safetensors", limit=1000)


def test_a_stale_view_neither_writes_nor_shows_newer_files(store):
    store.commit({"a": b"1"}, message="First")
    old = store.view()
    store.commit({"a": b"2"}, message="Second", parent=old)
    with pytest.raises(Changed):
        store.commit({"b": b"3"}, delete=["a"], message="Late", parent=old)
    store.squash()
    with pytest.raises(Changed):
        old.read("a")
    assert contents(store) == {"a": b"2"}


def test_racing_writers_lose_no_update(store):
    store.commit({"count": b"0"}, message="Start")

    def count(worker):
        for turn in range(3):
            store.commit({f"{worker}/{turn}": b"x"}, delete=[str(worker)], message="Mine")
            while True:
                try:
                    view = store.view()
                    new = {"count": b"%d" % (int(view.read("count")) + 1), "by": f"{worker} {turn}".encode()}
                    store.commit(new, message="Ours", parent=view)
                    break
                except Changed:
                    pass

    with ThreadPoolExecutor() as pool:
        list(pool.map(count, range(3)))
    assert contents(store)["count"] == b"9"
    assert contents(store).keys() == {"count", "by", "0/2", "1/2", "2/2"}


def test_a_folder_keeps_what_is_listed_and_what_is_not_the_stores(local):
    for turn in range(3):
        local.commit({"a": bytes([turn])}, message="Again")
    running, mine = f"files/{'b' * 32}-a", ("files/thesis.txt", "revisions/draft.json")
    old = (f"files/{'a' * 32}-a", f"revisions/{'a' * 32}.json", *mine)
    for name, age in (dict.fromkeys(old, 200_000) | {running: 0}).items():
        (path := local.path / name).touch()
        os.utime(path, (path.stat().st_mtime - age,) * 2)
    local.squash()
    view = local.view()
    left = {path.relative_to(local.path).as_posix() for path in local.path.glob("[fr]*/*")}
    assert left == {f"files/{view.files['a'].version}", f"revisions/{view.revision}.json", running, *mine}


def test_a_rename_whose_answer_was_lost_is_no_lost_race(local, monkeypatch):
    def repeated(source, target):
        monkeypatch.undo()
        source.rename(target)
        local.commit({"b": b"2"}, message="On top")
        raise FileNotFoundError(errno.ENOENT, "No such file")

    monkeypatch.setattr(Path, "rename", repeated)
    local.commit({"a": b"1"}, message="Mine", parent=local.view())
    assert contents(local) == {"a": b"1", "b": b"2"}


def test_listed_names_cannot_escape(hub, remote, local, tmp_path):
    for name in ("last/../../out", "last//etc/out", "last/..\\out"):
        hub.put("me/work", {name: b"x"})
        with pytest.raises(UserError, match="cannot be the name"):
            remote.view().download_folder("last", tmp_path / "in" / "down")
        hub.put("me/work", {name: None})
    (listing,) = local.path.glob("revisions/*")
    listing.write_text(json.dumps({"files": {"a": [1, "../../out"]}, "ancestors": []}))
    with pytest.raises(UserError, match="damaged"):
        local.view()
    assert not list(tmp_path.rglob("out"))


@both_transports
def test_transient_failures_are_outlasted_quietly(hub, remote, caplog, capfd):
    caplog.set_level(logging.INFO)
    remote.timeout = 2
    hub.fail(429, "/preupload/")
    hub.fail(500, hub.uploads)
    hub.fail("cut", hub.uploads)
    hub.fail(503, "/commit/", times=2)
    hub.fail("hang", "/revision/")
    hub.fail(502, "HEAD ")
    hub.fail("cut", "GET /xorb/" if hub.xet else "GET .*/resolve/")
    remote.commit({"w.safetensors": WEIGHTS}, message="Weights")
    assert contents(remote) == {"w.safetensors": WEIGHTS}
    assert not hub.faults and len(hub.repos["me/work"].commits) == 2
    assert "HTTP 429" in caplog.text and {record.name for record in caplog.records} == {"oxjax.hub"}
    assert not any(secret in caplog.text for secret in (SIGNATURE, TOKEN, XET_TOKEN)) and capfd.readouterr().err == ""
    assert not list(Path(hub.env["HF_HUB_CACHE"]).rglob("*"))


@pytest.mark.parametrize("headers", [{"Retry-After": "100"}, {"RateLimit": '"api";r=0;t=100'}])
def test_a_rate_limit_is_respected_beyond_the_call_that_met_it(hub, remote, headers):
    hub.requests.clear()
    hub.fail(429, headers=headers)
    for _ in range(2):
        with pytest.raises(Unreachable, match=r"\(HTTP 429, Injected\): try again later"):
            remote.view()
    assert len(hub.requests) == 1


@pytest.mark.parametrize(
    ("hub", "route"),
    [("lfs", "objects/batch"), ("lfs", "PUT /lfs/"), ("lfs", "GET .*/resolve/")]
    + [("xet", route) for route in ("-write-token", "/v1/xorbs/", "/shards", "-read-token", "/reconstructions/")],
    indirect=["hub"],
)
@pytest.mark.parametrize(
    ("fault", "kind", "cause"),
    [
        (401, UserError, "token was refused"),
        (403, UserError, "token was refused"),
        (429, Unreachable, "HTTP 429"),
        (500, Unreachable, "HTTP 500"),
        ("hang", Unreachable, "timed out"),
    ],
)
def test_both_transports_fail_alike_and_at_the_first_attempt(hub, remote, route, fault, kind, cause):
    remote.retry_timeout, remote.timeout = 0, 0.5 if fault == "hang" else 60
    hub.fail(fault, route)
    with pytest.raises(kind, match=cause) as caught:
        remote.commit({"w.safetensors": WEIGHTS}, message="Weights")
        contents(remote)
    assert caught.type is kind and "Secret" not in str(caught.value)


@pytest.mark.parametrize("hub", ["xet"], indirect=True)
def test_a_xet_transfer_can_be_cancelled(hub, remote, monkeypatch):
    monkeypatch.setitem(hub.__dict__, "closing", Mock(wait=lambda: remote.cancel.set() or released.wait()))
    released = threading.Event()
    hub.fail("hang", hub.uploads)
    with pytest.raises(Cancelled):
        remote.commit({"w.safetensors": WEIGHTS}, message="Weights")
    released.set()


@both_transports
def test_a_full_quota_is_named_and_the_token_is_not_blamed(hub, remote):
    hub.quota = -1
    with pytest.raises(UserError, match=f"storage quota is used up .HTTP 403, {QUOTA_REACHED}") as caught:
        remote.commit({"w.safetensors": WEIGHTS}, message="Weights")
    assert caught.type is UserError and "token" not in str(caught.value)


@both_transports
def test_pruning_frees_only_what_the_run_uploaded_and_replaced(hub, remote):
    def commit(data, run=""):
        remote.commit({"w.safetensors": data}, message="Weights", run=run)

    repo = hub.repos["me/work"]
    hub.put("me/work", {"w.safetensors": b"the user's"})
    commit(b"another run's", "other")
    commit(b"tagged", "ours")
    repo.tags["v1"] = repo.commits[-1]
    for data, run in [(b"final", "ours"), (b"old", "ours"), (b"final", ""), (b"older", "ours"), (b"new", "ours")]:
        commit(data, run)
    ids = [commit.id for commit in repo.commits]
    HubStore("me/work").prune("ours")  # As after a restart.
    assert repo.stored.keys() == set(map(sha256, [b"the user's", b"another run's", b"tagged", b"final", b"new"]))
    assert [commit.id for commit in repo.commits] == ids and contents(remote) == {"w.safetensors": b"new"}


def test_the_history_of_a_repository_with_another_use_is_not_squashed(hub, remote):
    hub.put("me/work", {"thesis.txt": b"1"})
    (model := HubStore("me/model")).create()
    model.commit({"config.json": b"{}"}, message="Model")
    for store in (remote, model):
        store.squash()
        assert len(hub.repos[store.repo].commits) == 2


def test_links_are_not_listed(tmp_path):
    (folder := tmp_path / "up").mkdir()
    for path in (tmp_path / "secret", folder / "plain"):
        path.touch()
    for name, target in {"file": "../secret", "folder": "..", "broken": "absent"}.items():
        (folder / name).symlink_to(target)
    assert files_in(folder) == {"plain": folder / "plain"}


def test_a_commit_whose_answer_was_lost_is_no_lost_race(hub, remote):
    hub.fail("lost", "/commit/")
    remote.commit({"a": b"1"}, message="Mine", parent=remote.view())
    assert not hub.faults and len(hub.repos["me/work"].commits) == 2
    old = remote.view()
    hub.put("me/work", {"b": b"2"})
    hub.fail("lost", "/commit/")
    with pytest.raises(Changed):
        remote.commit({"a": b"3"}, message="Late", parent=old)


def test_waiting_can_be_cancelled(hub, remote):
    hub.fail(429, headers={"Retry-After": "25"})
    threading.Timer(0.2, remote.cancel.set).start()
    with pytest.raises(Cancelled):
        remote.view()
    hub.requests.clear()
    with pytest.raises(Cancelled):
        HubStore("me/work", cancel=remote.cancel).view()
    assert not hub.requests


def test_a_refused_connection_is_retried_by_our_policy_alone(hub, remote):
    hub.__exit__()
    session, remote.retry_timeout = huggingface_hub.get_session(), 0.1
    with pytest.raises(Unreachable, match="the connection failed"):
        remote.commit({"w.safetensors": WEIGHTS}, message="Weights")
    assert huggingface_hub.get_session() is session  # The library's own retry would have replaced it.


def test_absent_unreachable_and_refused_are_told_apart(hub, remote, tmp_path, monkeypatch):
    for absent in (HubStore("me/absent"), FolderStore(tmp_path / "absent")):
        with pytest.raises(Missing):
            absent.view()
    for token in (READ_TOKEN, "hf_wrongSecret", "hf_two\nlinesSecret"):
        with pytest.raises(UserError, match="HF_TOKEN") as caught:
            HubStore("me/work", token).create()
        assert caught.type is UserError and "Secret" not in str(caught.value)
    hub.fail(500, times=1000)
    with pytest.raises(Unreachable, match="HTTP 500"):
        HubStore("me/work", retry_timeout=0.2).view()
    assert (require_token(), require_token("given")) == (TOKEN, "given")
    monkeypatch.delenv("HF_TOKEN")
    with pytest.raises(UserError, match="hf auth login"):
        require_token()


def test_visibility_and_the_plain_client(hub, remote):
    public = HubStore("open")
    public.create(private=False)
    assert hub.repos["me/work"].private and not hub.repos["me/open"].private
    with pytest.raises(UserError, match="me/open exists and is public"):
        public.create(private=True)
    public.may_be_public = True
    public.create(private=True)
    public.commit({"README.md": b"# Card", "d/w.safetensors": WEIGHTS}, message="Model")
    assert Path(huggingface_hub.snapshot_download("me/open"), "d/w.safetensors").read_bytes() == WEIGHTS
    assert Path(huggingface_hub.hf_hub_download("me/open", "README.md")).read_bytes() == b"# Card"
