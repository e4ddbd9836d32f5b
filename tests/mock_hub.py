"""A Hugging Face hub on loopback, which the real clients talk to."""

import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

FILE = re.compile(r"/(?P<repo>[^/]+/[^/]+)/resolve/(?P<revision>[^/]+)/(?P<path>.+)")
API = re.compile(
    r"/api/models/(?P<repo>[^/]+/[^/]+)(/(?P<call>revision|tree)/(?P<revision>[^/]+)(/(?P<path>.+))?)?"
)


class MockHub(ThreadingHTTPServer):
    request_queue_size = 128

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.commits, self.refs = {}, {}
        self.lists_files = True
        self.broken = set()
        """Files whose download is refused."""
        self.downloads = []
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def push(self, repo, folder, ref="main"):
        """Returns the commit."""
        paths = sorted(path for path in folder.rglob("*") if path.is_file())
        files = {str(path.relative_to(folder)): path.read_bytes() for path in paths}
        commit = digest(repr([(name, digest(content)) for name, content in files.items()]).encode())
        self.commits[commit] = files
        self.refs.setdefault(repo, {}).update({ref: commit, commit: commit})
        return commit

    def stop(self):
        self.shutdown()
        self.server_close()


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, urlsplit(self.path).path
        request = FILE.fullmatch(path) or (hub.lists_files and API.fullmatch(path))
        if not request:
            return self.answer(404)
        if request["repo"] not in hub.refs:
            return self.answer(404, {"X-Error-Code": "RepoNotFound"})
        commit = hub.refs[request["repo"]].get(unquote(request["revision"] or "main"))
        if commit is None:
            return self.answer(404, {"X-Error-Code": "RevisionNotFound"})
        files, name = hub.commits[commit], unquote(request["path"] or "")
        if request.re is FILE:
            return self.send_file(commit, name, files.get(name))
        if request["call"] == "tree":
            listed = [each for each in files if each.startswith(name)]
            body = [
                {"type": "file", "path": each, "size": len(files[each]), "oid": digest(files[each])}
                for each in listed
            ]
        else:
            body = {"id": request["repo"], "sha": commit, "siblings": [{"rfilename": each} for each in files]}
        return self.answer(200, body=json.dumps(body).encode())

    do_HEAD = do_GET

    def send_file(self, commit, name, content):
        if content is None:
            return self.answer(404, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": commit})
        if self.command == "GET":
            if name in self.server.broken:
                return self.answer(403)
            self.server.downloads.append(name)
        return self.answer(200, {"X-Repo-Commit": commit, "ETag": f'"{digest(content)}"'}, content)

    def answer(self, status, headers=None, body=b""):
        self.send_response(status)
        for key, value in {**(headers or {}), "Content-Length": len(body)}.items():
            self.send_header(key, str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


def digest(content):
    return hashlib.sha1(content).hexdigest()
