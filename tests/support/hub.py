"""A small model hub on a local port, which speaks as much of the protocol as a download needs."""

import hashlib
import json
import re
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

TOKEN = "hf_accepted"


@dataclass
class Repository:
    gated: bool = False
    refs: dict = field(default_factory=dict)  # branch -> commit
    commits: dict = field(default_factory=dict)  # commit -> {file: bytes}

    def push(self, files, branch="main"):
        commit = hashlib.sha1(repr(files).encode()).hexdigest()
        self.commits[commit], self.refs[branch] = files, commit
        return commit


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.repositories = {}
        self.requests = []


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests.append(self.path)
        path = urlsplit(self.path).path
        match = re.fullmatch(r"/api/models/(.+)/revision/([^/]+)()", path)
        match = match or re.fullmatch(r"/(.+)/resolve/([^/]+)/(.+)", path)
        if not match or match[1] not in self.server.repositories:
            return self.reply(401, {"X-Error-Code": "RepoNotFound"})
        repository, revision, file = self.server.repositories[match[1]], unquote(match[2]), match[3]
        commit = repository.refs.get(revision, revision)
        if commit not in repository.commits:
            return self.reply(404, {"X-Error-Code": "RevisionNotFound"})
        files = repository.commits[commit]
        if not file:
            info = {"id": match[1], "sha": commit, "siblings": [{"rfilename": name} for name in files]}
            return self.reply(200, {}, json.dumps(info).encode())
        if repository.gated and self.headers["Authorization"] != f"Bearer {TOKEN}":
            return self.reply(401, {"X-Error-Code": "GatedRepo"})
        if file not in files:
            return self.reply(404, {"X-Error-Code": "EntryNotFound"})
        return self.reply(200, {"X-Repo-Commit": commit, "ETag": hashlib.sha1(files[file]).hexdigest()}, files[file])

    do_HEAD = do_GET

    def reply(self, status, headers, body=b""):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass
