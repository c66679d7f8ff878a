"""A stand-in for the Hub on 127.0.0.1, which the real huggingface_hub and datasets clients talk to."""

import base64
import hashlib
import json
import re
import threading
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlparse

TOKEN = "hf_loopbackSecret123"


@dataclass
class Repo:
    private: bool = False
    files: dict = field(default_factory=dict)
    commits: int = 0

    @property
    def sha(self):
        return hashlib.sha1(b"".join(self.files.values())).hexdigest()


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def answer(self, status, body=None, **headers):
        content = body if isinstance(body, bytes) else json.dumps(body or {} if body != [] else []).encode()
        self.send_response(status)
        for name, value in {"Content_Length": len(content), **headers}.items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(content)

    def missing(self, what, **headers):
        self.answer(404, {"error": what}, X_Error_Code=what, **headers)

    def do_GET(self):
        path, repos = unquote(urlparse(self.path).path), self.server.repos
        if path == "/api/whoami-v2":
            return self.answer(200, {"name": "me"})
        if found := re.fullmatch(r"/(.+)/resolve/[^/]+/(.+)", path):
            if not (repo := repos.get(found[1])):
                return self.missing("RepoNotFound")
            if (content := repo.files.get(found[2])) is None:
                return self.missing("EntryNotFound", X_Repo_Commit=repo.sha)
            return self.answer(200, content, ETag=f'"{hashlib.sha1(content).hexdigest()}"', X_Repo_Commit=repo.sha)
        found = re.fullmatch(r"/api/(?:models/)?(.+?)(?:/(revision|tree|auth-check)(?:/[^/]+/?(.*))?)?", path)
        if not found or not (repo := repos.get(found[1])):
            return self.missing("RepoNotFound")
        if found[2] == "tree":
            return self.answer(200, self.entries(repo, found[3] or "", "recursive=true" in self.path.lower()))
        siblings = [{"rfilename": name} for name in repo.files]
        self.answer(
            200,
            {"id": found[1].removeprefix("datasets/"), "sha": repo.sha, "private": repo.private, "siblings": siblings},
        )

    do_HEAD = do_GET

    def entries(self, repo, folder, recursive):
        entries = {}
        for name, content in repo.files.items():
            parts = name.split("/")
            for depth in range(1, len(parts) + 1):
                path, parent = "/".join(parts[:depth]), "/".join(parts[: depth - 1])
                if parent == folder or (recursive and parent.startswith(folder)):
                    kind = "file" if path == name else "directory"
                    entries[path] = {
                        "type": kind,
                        "path": path,
                        "size": len(content),
                        "oid": hashlib.sha1(content).hexdigest(),
                    }
        return list(entries.values())

    def do_POST(self):
        hub, size = self.server, int(self.headers["Content-Length"])
        if "/commit/" in self.path and hub.fault == "cut":
            self.rfile.read(size // 2)
            return self.connection.close()
        body = self.rfile.read(size)
        if found := re.fullmatch(r"/api/(datasets/.+)/paths-info/.+", self.path):
            wanted = unquote(body.decode())
            entries = self.entries(hub.repos[found[1]], "", True)
            return self.answer(
                200, [entry for entry in entries if re.search(f"paths={re.escape(entry['path'])}(&|$)", wanted)]
            )
        if self.headers.get("Authorization") != f"Bearer {TOKEN}":
            return self.answer(401, {"error": "Invalid credentials"})
        if self.path == "/api/validate-yaml":
            return self.answer(200)
        if self.path == "/api/repos/create":
            request = json.loads(body)
            name = f"{request.get('organization') or 'me'}/{request['name']}"
            status = 409 if name in hub.repos else 200
            hub.repos.setdefault(name, Repo(request.get("private") or request.get("visibility") == "private"))
            return self.answer(status, {"url": f"{hub.url}/{name}"})
        name, action = re.fullmatch(r"/api/models/(.+)/(preupload|commit)/main", self.path).groups()
        if action == "preupload":
            files = [
                {"path": file["path"], "uploadMode": "regular", "shouldIgnore": False}
                for file in json.loads(body)["files"]
            ]
            return self.answer(200, {"files": files})
        if hub.fault:
            return self.answer(hub.fault, {"error": "Something broke"})
        repo = hub.repos[name]
        for line in map(json.loads, body.splitlines()):
            if line["key"] == "file":
                repo.files[line["value"]["path"]] = base64.b64decode(line["value"]["content"])
            elif line["key"] == "deletedFile":
                del repo.files[line["value"]["path"]]
        repo.commits += 1
        self.answer(200, {"commitUrl": f"{hub.url}/{name}/commit/{repo.sha}", "commitOid": repo.sha})


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.repos, self.fault = {}, None
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def handle_error(self, *_):
        pass  # the cut connections are on purpose

    def host(self, name, folder):
        files = {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()}
        self.repos[name] = Repo(files=files)
