"""A stand-in for the Hugging Face Hub on loopback, which the real client talks to. It has LFS and Xet.

def test_push(hub):  # The fixture also points this process's client at it.
    hub.fail(429, "/commit/", headers={"Retry-After": "1"})
    subprocess.run(command, env=os.environ | hub.env)
    assert "config.json" in hub.files("me/model")
"""

import base64
import contextlib
import hashlib
import json
import re
import socket
import struct
import threading
import time
import uuid
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import pytest

TOKEN, READ_TOKEN, USER = "hf_loopbackWriteSecret", "hf_loopbackReadSecret", "me"
SIGNATURE = "loopbackSignedSecret"  # In the addresses for uploads, which take no token.
XET_TOKEN = "loopbackXetSecret"
LICENSES = ("apache-2.0", "mit", "cc-by-4.0", "other")
QUOTA_REACHED = "Private repository storage limit reached, please upgrade your plan"
REPO = r"(?P<name>[\w.-]+/[\w.-]+?)"


class Refusal(Exception):
    def __init__(self, status, message, code=None):
        self.answer = (
            status,
            {"error": message},
            {"X-Error-Message": message} | ({"X-Error-Code": code} if code else {}),
        )


@dataclass
class Commit:
    files: dict[str, bytes]
    title: str = "initial commit"
    description: str = ""
    id: str = field(default_factory=lambda: hashlib.sha1(uuid.uuid4().bytes).hexdigest())


@dataclass
class Repo:
    private: bool
    commits: list[Commit] = field(default_factory=lambda: [Commit({".gitattributes": b"*.safetensors filter=lfs\n"})])
    tags: dict[str, Commit] = field(default_factory=dict)
    stored: dict[str, int] = field(default_factory=dict)  # The sizes of the large files that count against the quota.

    def at(self, revision):
        for commit in reversed(self.commits):
            if revision in (None, "main", commit.id):
                return commit
        raise Refusal(404, "Invalid rev id", "RevisionNotFound")


def blob_id(data):
    return hashlib.sha1(b"blob %d\0" % len(data) + data).hexdigest()


def sha256(data):
    return hashlib.sha256(data).hexdigest()


def xet_hex(digest):
    return "".join(f"{word:016x}" for word in struct.unpack("<4Q", digest))


class Hub:
    def __init__(self, home, xet=False):
        self.xet, self.xorbs = xet, {}
        self.quota = float("inf")  # In bytes.
        self.repos: dict[str, Repo] = {}
        self.requests: list[tuple[str, str]] = []  # Method and path, as they arrive.
        self.faults, self.objects = [], {}
        self.lock, self.closing = threading.RLock(), threading.Event()
        self.server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        self.server.hub = self
        self.url = f"http://127.0.0.1:{self.server.server_port}"
        self.env = {
            "HF_ENDPOINT": self.url,
            "HF_TOKEN": TOKEN,
            "HF_HOME": str(home),
            "HF_HUB_CACHE": str(home / "hub"),
            "HF_HUB_OFFLINE": "0",
            "HF_HUB_DISABLE_XET": "0" if xet else "1",
            "HF_XET_CACHE": str(home / "xet"),
            "HF_XET_DATA_DEFAULT_CAS_ENDPOINT": self.url,
            "HF_XET_TELEMETRY_ENABLED": "0",
            "HF_XET_XORB_COMPRESSION_POLICY": "none",  # So that the stand-in can read the chunks.
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "NO_PROXY": "127.0.0.1",
            "no_proxy": "127.0.0.1",
        }

    def __enter__(self):
        threading.Thread(target=self.server.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.closing.set()
        self.server.shutdown()
        self.server.server_close()

    def files(self, name):
        return self.repos[name].commits[-1].files

    def put(self, name, files, private=True):
        """Commits files behind the client's back, unchecked. None deletes one."""
        with self.lock:
            repo = self.repos.setdefault(name, Repo(private))
            repo.commits.append(Commit({k: v for k, v in (self.files(name) | files).items() if v is not None}, "put"))
            for path, data in files.items():
                if data and path.endswith(".safetensors"):
                    self.objects[sha256(data)], repo.stored[sha256(data)] = data, len(data)

    @property
    def uploads(self):
        """The pattern of the requests that carry a large file."""
        return "POST /v1/xorbs/" if self.xet else "PUT /lfs/"

    def fail(self, how, pattern="", times=1, headers=None):
        """Spoils the next requests whose "METHOD /path" has `pattern` in it. `faults` holds those still to come.

        `how` is a status; "cut" (closes halfway through the request's body, or through the answer's if it has none);
        "hang" (never answers); or "lost" (does what was asked, and closes without an answer).
        """
        with self.lock:
            self.faults += [(pattern, how, headers or {})] * times

    def answer(self, method, path, headers, body):
        token = headers.get("Authorization", "").removeprefix("Bearer ")
        if token not in ((XET_TOKEN,) if re.match(r"/v\d/", path) else ("", TOKEN, READ_TOKEN)):
            raise Refusal(401, "Invalid credentials in Authorization header")
        for methods, pattern, writes, route in ROUTES:
            if method in methods.split() and (match := re.fullmatch(pattern, path)):
                found = match.groupdict()
                repo = self.repos.get(found.get("name"))
                if "name" in found and (repo is None or (repo.private and not token)):
                    raise Refusal(404 if token else 401, "Repository not found", "RepoNotFound")
                if writes and token != TOKEN:
                    raise Refusal(403 if token else 401, "You don't have the rights to write here")
                answer = route(self, repo=repo, body=body, headers=headers, **found)
                return answer if isinstance(answer, tuple) else (200, answer, {})
        raise Refusal(404, f"The stand-in has no route {method} {path}")

    def create(self, body, **_):
        asked = json.loads(body)
        name = f"{asked.get('organization') or USER}/{asked['name']}"
        status = 409 if name in self.repos else 200
        self.repos.setdefault(name, Repo(asked.get("visibility") == "private" or bool(asked.get("private"))))
        return status, {"url": f"{self.url}/{name}"}, {}

    def info(self, repo, name, revision, **_):
        commit = repo.at(revision)
        siblings = [{"rfilename": k, "size": len(v), "blobId": blob_id(v)} for k, v in commit.files.items()]
        for file, data in zip(siblings, commit.files.values(), strict=True):
            if sha256(data) in repo.stored:
                file["lfs"] = {"sha256": sha256(data), "size": len(data), "pointerSize": 130}
        return {"id": name, "sha": commit.id, "private": repo.private, "siblings": siblings}

    def tree(self, repo, revision, folder, **_):
        files = {k: v for k, v in repo.at(revision).files.items() if not folder or k.startswith(f"{folder}/")}
        if folder and not files:
            raise Refusal(404, "Entry not found", "EntryNotFound")
        return [{"type": "file", "path": k, "size": len(v), "oid": blob_id(v)} for k, v in files.items()]

    def history(self, repo, **_):
        shared = {"authors": [{"user": USER}], "date": "2026-01-01T00:00:00.000Z"}
        return [{"id": c.id, "title": c.title, "message": c.description, **shared} for c in reversed(repo.commits)]

    def refs(self, repo, **_):
        def listed(kind, commits):
            return [{"name": k, "ref": f"refs/{kind}/{k}", "targetCommit": v.id} for k, v in commits.items()]

        branches = listed("heads", {"main": repo.commits[-1]})
        return {"branches": branches, "tags": listed("tags", repo.tags), "converts": [], "pullRequests": []}

    def large_files(self, repo, **_):
        shared = {"oid": "0" * 40, "filename": "", "pushedAt": "2026-01-01T00:00:00.000Z"}
        return [{"fileOid": oid, "size": size, **shared} for oid, size in repo.stored.items()]

    def delete_large_files(self, repo, body, **_):
        asked = json.loads(body)["deletions"]
        for oid in asked["sha"]:
            del repo.stored[oid]
        for commit in repo.commits:
            commit.files = {k: v for k, v in commit.files.items() if sha256(v) not in asked["sha"]}
            if asked["rewriteHistory"]:
                commit.id = Commit({}).id
        return {}

    def validate(self, body, **_):
        named = re.search(r"(?m)^license: (.*)", json.loads(body)["content"])
        if named and named[1].strip('"') not in LICENSES:
            return 400, {"errors": [{"message": f'"license" must be one of [{", ".join(LICENSES)}]'}]}, {}
        return {"errors": [], "warnings": []}

    def require_space(self):
        if sum(size for repo in self.repos.values() for size in repo.stored.values()) > self.quota:
            raise Refusal(403, QUOTA_REACHED)

    def xet_token(self, scope, **_):
        if scope == "write":
            self.require_space()
        grant = {"casUrl": self.url, "accessToken": XET_TOKEN, "exp": int(time.time()) + 3600}
        names = ("X-Xet-Cas-Url", "X-Xet-Access-Token", "X-Xet-Token-Expiration")
        return 200, grant, dict(zip(names, grant.values(), strict=True))

    def upload_xorb(self, xorb, body, **_):
        """A xorb is a list of chunks. Each has a header of 8 bytes, with its size and its compression."""
        chunks, at = [], 0
        while at < len(body) and body[at] == 0:
            assert body[at + 4] == 0
            size = int.from_bytes(body[at + 1 : at + 4], "little")
            chunks.append(body[at + 8 : (at := at + 8 + size)])
        self.xorbs[xorb] = chunks
        return {"was_inserted": True}

    def upload_shard(self, body, **_):
        """A shard lists each file as ranges of chunks, in records of 48 bytes."""
        records = (body[at : at + 48] for at in range(48, len(body), 48))
        while not (header := next(records)).startswith(b"\xff" * 32):
            flags, count = struct.unpack_from("<2I", header, 32)
            terms = [struct.unpack("<32s4I", next(records)) for _ in range(count)]
            data = b"".join(b"".join(self.xorbs[xet_hex(xorb)][start:end]) for xorb, _, _, start, end in terms)
            self.objects[sha256(data)] = data
            for _ in range(count * (flags >> 31) + (flags >> 30 & 1)):  # Its hashes.
                next(records)
        return {"result": 1}

    def reconstruct(self, oid, headers, **_):
        """A file is served as one xorb, which is named by the file's SHA-256."""
        data = self.objects[oid]
        if int(re.search(r"\d+", headers.get("Range", "0"))[0]) >= len(data):
            raise Refusal(416, "Range not satisfiable")
        chunks = {"start": 0, "end": -(-len(data) // 2**16)}
        fetch = {"range": chunks, "url": f"{self.url}/xorb/{oid}?signature={SIGNATURE}"}
        fetch["url_range"] = {"start": 0, "end": len(data) + 8 * chunks["end"] - 1}
        term = {"hash": oid, "unpacked_length": len(data), "range": chunks}
        return {"offset_into_first_range": 0, "terms": [term], "fetch_info": {oid: [fetch]}}

    def download_xorb(self, oid, **_):
        data = self.objects[oid]
        chunks = (data[at : at + 2**16] for at in range(0, len(data), 2**16))
        return b"".join(2 * (b"\0" + len(chunk).to_bytes(3, "little")) + chunk for chunk in chunks)

    def resolve(self, repo, name, revision, file, headers, **_):
        commit = repo.at(revision)
        if file not in commit.files:
            raise Refusal(404, "Entry not found", "EntryNotFound")
        data = commit.files[file]
        known = {"ETag": f'"{blob_id(data)}"', "X-Repo-Commit": commit.id}
        if self.xet and sha256(data) in repo.stored:
            route = f"{self.url}/api/models/{name}/xet-read-token/{commit.id}"
            known |= {"X-Xet-Hash": sha256(data), "X-Xet-Refresh-Route": route}
        if rest := re.fullmatch(r"bytes=(\d+)-", headers.get("Range", "")):
            return 206, data[int(rest[1]) :], known | {"Content-Range": f"bytes {rest[1]}-{len(data) - 1}/{len(data)}"}
        return 200, data, known

    def preupload(self, repo, body, **_):
        def mode(path, size, sample):
            large = path.endswith(".safetensors") or size > 1 << 20 or b"\0" in base64.b64decode(sample)
            old = repo.commits[-1].files.get(path)
            oid = None if old is None else hashlib.sha256(old).hexdigest() if large else blob_id(old)
            return {"path": path, "uploadMode": "lfs" if large else "regular", "shouldIgnore": False, "oid": oid}

        return {"files": [mode(**file) for file in json.loads(body)["files"]]}

    def batch(self, body, **_):
        self.require_space()
        objects = json.loads(body)["objects"]
        for wanted in objects:
            if wanted["oid"] not in self.objects:
                wanted["actions"] = {"upload": {"href": f"{self.url}/lfs/{wanted['oid']}?signature={SIGNATURE}"}}
        return {"transfer": "basic", "objects": objects}

    def upload(self, oid, body, **_):
        if hashlib.sha256(body).hexdigest() != oid:
            raise Refusal(400, "The contents do not match their id")
        self.objects[oid] = body
        return {}

    def commit(self, repo, name, body, **_):
        header, *changes = map(json.loads, body.splitlines())
        header, files = header["value"], dict(repo.commits[-1].files)
        if header.get("parentCommit", repo.commits[-1].id) != repo.commits[-1].id:
            raise Refusal(412, "A commit has happened since. Please refresh and try again.")
        for change in changes:
            kind, value, path = change["key"], change["value"], change["value"]["path"]
            if kind == "file":
                files[path] = base64.b64decode(value["content"])
            elif kind == "lfsFile" and value["oid"] in self.objects:
                files[path] = self.objects[value["oid"]]
                repo.stored[value["oid"]] = value["size"]
            elif kind == "deletedFile" and path in files:
                del files[path]
            elif kind == "deletedFolder":
                files = {k: v for k, v in files.items() if not k.startswith(f"{path.rstrip('/')}/")}
            else:
                raise Refusal(404, "A file with this name doesn't exist", "EntryNotFound")
        repo.commits.append(new := Commit(files, header["summary"], header.get("description", "")))
        return {"commitUrl": f"{self.url}/{name}/commit/{new.id}", "commitOid": new.id}

    def squash(self, repo, **_):
        repo.commits = [Commit(repo.commits[-1].files, "Super-squash")]
        return {"commitId": repo.commits[-1].id}


# Methods, path, whether it takes the right to write, and the answer.
ROUTES = [
    ("GET", "/api/whoami-v2", False, lambda hub, **_: {"type": "user", "name": USER, "orgs": []}),
    ("POST", "/api/validate-yaml", False, Hub.validate),
    ("POST", "/api/repos/create", True, Hub.create),
    ("GET", f"/api/models/{REPO}/auth-check", False, lambda hub, **_: {}),
    ("GET", f"/api/models/{REPO}/auth-check/write", True, lambda hub, **_: {}),
    ("GET", f"/api/models/{REPO}(?:/revision/(?P<revision>[^/]+))?", False, Hub.info),
    ("GET", f"/api/models/{REPO}/tree/(?P<revision>[^/]+)/?(?P<folder>.*)", False, Hub.tree),
    ("GET", f"/api/models/{REPO}/commits/main", False, Hub.history),
    ("GET", f"/api/models/{REPO}/refs", False, Hub.refs),
    ("GET", f"/api/models/{REPO}/lfs-files", True, Hub.large_files),
    ("POST", f"/api/models/{REPO}/lfs-files/batch", True, Hub.delete_large_files),
    ("GET", f"/api/models/{REPO}/xet-(?P<scope>read)-token/[^/]+", False, Hub.xet_token),
    ("GET", f"/api/models/{REPO}/xet-(?P<scope>write)-token/[^/]+", True, Hub.xet_token),
    # The client falls back to these when Xet's newer routes answer 404.
    ("POST", r"/v1/xorbs/default/(?P<xorb>\w+)", False, Hub.upload_xorb),
    ("POST", "/v1/shards", False, Hub.upload_shard),
    ("GET", r"/v1/reconstructions/(?P<oid>\w+)", False, Hub.reconstruct),
    ("GET", r"/xorb/(?P<oid>\w+)", False, Hub.download_xorb),
    ("POST", f"/api/models/{REPO}/preupload/main", True, Hub.preupload),
    ("POST", f"/api/models/{REPO}/commit/main", True, Hub.commit),
    ("POST", f"/api/models/{REPO}/super-squash/main", True, Hub.squash),
    ("POST", rf"/{REPO}\.git/info/lfs/objects/batch", True, Hub.batch),
    ("PUT", r"/lfs/(?P<oid>\w+)", False, Hub.upload),
    ("GET HEAD", f"/{REPO}/resolve/(?P<revision>[^/]+)/(?P<file>.+)", False, Hub.resolve),
]


class Handler(BaseHTTPRequestHandler):
    def serve(self):
        hub, path, size = self.server.hub, unquote(urlsplit(self.path).path), int(self.headers["Content-Length"] or 0)
        with hub.lock:
            hub.requests.append((self.command, path))
            due = [i for i, fault in enumerate(hub.faults) if re.search(fault[0], f"{self.command} {path}")]
            _, fault, headers = hub.faults.pop(due[0]) if due else (None, None, {})
        if fault == "hang":
            return hub.closing.wait()
        body = self.rfile.read(size // 2 if fault == "cut" else size)
        if len(body) < size:
            return self.connection.shutdown(socket.SHUT_RDWR)
        if isinstance(fault, int):
            status, answer = fault, {"error": "Injected"}
        else:
            try:
                with hub.lock:
                    status, answer, headers = hub.answer(self.command, path, self.headers, body)
            except Refusal as refusal:
                status, answer, headers = refusal.answer
        if fault == "lost":
            return None
        self.send_response(status)
        if not isinstance(answer, bytes):
            answer, headers = json.dumps(answer).encode(), {"Content-Type": "application/json"} | headers
        for key, value in (headers | {"Content-Length": len(answer)}).items():
            self.send_header(key, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(answer[: len(answer) // 2] if fault == "cut" else answer)

    do_GET = do_HEAD = do_POST = do_PUT = serve

    def handle(self):
        with contextlib.suppress(OSError):  # Clients get killed.
            super().handle()

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def serving(home, xet=False):
    """A stand-in that this process's client and its children use, for fixtures of any scope."""
    import huggingface_hub
    from huggingface_hub import constants, hf_api

    with Hub(home, xet) as hub, pytest.MonkeyPatch.context() as patch:
        for name, value in hub.env.items():
            patch.setenv(name, value)
        settings = {  # The library read the environment when it was imported.
            "ENDPOINT": hub.url,
            "HUGGINGFACE_CO_URL_TEMPLATE": hub.url + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": hub.env["HF_HUB_CACHE"],
            "HF_TOKEN_PATH": str(home / "token"),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_XET": not xet,
            "HF_HUB_DISABLE_TELEMETRY": True,
        }
        for name, value in settings.items():
            patch.setattr(constants, name, value)
        patch.setattr(hf_api.api, "endpoint", hub.url)
        patch.setattr("oxjax.hub.FIRST_PAUSE", 0.02)
        huggingface_hub.close_session()  # Its client read the proxies.
        yield hub
        huggingface_hub.close_session()


@pytest.fixture
def hub(tmp_path_factory, request):
    with serving(tmp_path_factory.mktemp("hf"), getattr(request, "param", "lfs") == "xet") as served:
        yield served


both_transports = pytest.mark.parametrize("hub", ["lfs", "xet"], indirect=True)
