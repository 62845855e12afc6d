"""A loopback stand-in for the Hub, with just enough of its API for the real client to push and pull."""

import base64
import hashlib
import json
import re
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlparse

TOKEN = "hf_stand_in"


class StandInHub(ThreadingHTTPServer):
    """Every repository is private. `commits[repo][revision]` maps paths to bytes."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.commits, self.blobs = {}, {}
        self.refuse_once, self.created = set(), {}

    def commit(self, repo, branch, changes):
        files = self.commits[repo].get(branch, self.commits[repo]["main"]) | changes
        files = {path: content for path, content in files.items() if content is not None}
        self.commits[repo] |= {branch: files, sha_of(files): files}
        return sha_of(files)


def sha_of(files):
    return hashlib.sha1(repr(sorted(files.items())).encode()).hexdigest()


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *args):
        pass

    def reply(self, body, status=200, **headers):
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        for name, value in {"Content_Length": len(body), **headers}.items():
            self.send_header(name.replace("_", "-"), value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def handle_any(self):
        hub, path = self.server, unquote(urlparse(self.path).path)
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if path.startswith("/blobs/"):
            hub.blobs[path.removeprefix("/blobs/")] = body
            return self.reply({})
        if path == "/api/validate-yaml":
            return self.reply({})
        if self.headers.get("Authorization") != f"Bearer {TOKEN}":
            return self.reply({"error": "no token"}, 401, X_Error_Code="RepoNotFound")
        if path == "/api/repos/create":
            request = json.loads(body)
            repo = f"{request['organization']}/{request['name']}"
            hub.created.setdefault(repo, request)
            hub.commits.setdefault(repo, {"main": {}})
            return self.reply({"url": f"{hub.url}/{repo}"})
        repo, action, rest = re.fullmatch(r"(?:/api/models)?/([^/]+/[^/.]+)(?:\.git)?/?([^/]*)/?(.*)", path).groups()
        if repo not in hub.commits:
            return self.reply({"error": "no repository"}, 404, X_Error_Code="RepoNotFound")
        return self.upload(repo, action, rest, body) if self.command == "POST" else self.download(repo, action, rest)

    def upload(self, repo, action, branch, body):
        hub = self.server
        if action == "branch":
            return self.reply({"sha": hub.commit(repo, branch, {})})
        if action == "preupload":
            modes = {True: "lfs", False: "regular"}
            files = [
                file | {"uploadMode": modes[file["path"].endswith("tensors")]} for file in json.loads(body)["files"]
            ]
            return self.reply({"files": [file | {"shouldIgnore": False} for file in files]})
        if action == "info":
            objects = json.loads(body)["objects"]
            return self.reply(
                {"objects": [o | {"actions": {"upload": {"href": f"{hub.url}/blobs/{o['oid']}"}}} for o in objects]}
            )
        if repo in hub.refuse_once:
            hub.refuse_once.remove(repo)
            return self.reply({"error": "over quota"}, 403)
        entries = [json.loads(line)["value"] for line in body.splitlines()[1:]]
        sha = hub.commit(
            repo,
            branch,
            {
                e["path"]: hub.blobs[e["oid"]] if "oid" in e else e.get("content") and base64.b64decode(e["content"])
                for e in entries
            },
        )
        return self.reply({"commitOid": sha, "commitUrl": f"{hub.url}/{repo}/commit/{sha}"})

    def download(self, repo, action, rest):
        revision, _, name = rest.partition("/")
        if action in ("commits", "discussions"):
            return self.reply([] if action == "commits" else {"discussions": [], "count": 0, "start": 0})
        if (files := self.server.commits[repo].get(revision or "main")) is None:
            return self.reply({"error": "no revision"}, 404, X_Error_Code="RevisionNotFound")
        if action == "tree":
            return self.reply(
                [{"type": "file", "path": p, "size": len(files[p]), "oid": ""} for p in files if p.startswith(name)]
            )
        if action != "resolve":
            return self.reply({"id": repo, "sha": sha_of(files), "siblings": [{"rfilename": path} for path in files]})
        if name not in files:
            return self.reply({"error": "no file"}, 404, X_Error_Code="EntryNotFound", X_Repo_Commit=sha_of(files))
        return self.reply(files[name], ETag=f'"{hashlib.sha256(files[name]).hexdigest()}"', X_Repo_Commit=sha_of(files))

    do_GET = do_HEAD = do_POST = do_PUT = handle_any
