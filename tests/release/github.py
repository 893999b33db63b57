"""As much of GitHub's API as `gh` needs for one release and one issue, on loopback."""

import json
from urllib.parse import parse_qs, urlsplit

from tests.fetch import servers


class Api(servers.Handler):
    """Its server has `release` (None at first), `issues`, and `assets`, a folder."""

    def handle_any(self):
        url, server = urlsplit(self.path), self.server
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        path = url.path.partition("/repos/")[2].split("/")[2:] or [url.path.rpartition("/")[2]]
        server.requests.append((self.command, *path))
        match [self.command, *path]:
            case ["POST", "graphql"]:
                found = server.release and {"databaseId": 1, "isDraft": server.release["draft"]}
                self.send({"data": {"repository": {"release": found}}})
            case ["POST", "releases"]:
                server.release = json.loads(body)
                self.send(self.release())
            case ["PATCH", "releases", "1"]:
                server.release |= json.loads(body)
                self.send(self.release())
            case ["GET", "releases", "1"]:
                self.send(self.release())
            case ["GET", "releases", "tags", _] if server.release and not server.release["draft"]:
                self.send(self.release())
            case ["POST", "releases", "1", "assets"]:
                name = parse_qs(url.query)["name"][0].replace(" ", ".")  # as GitHub renames them
                (server.assets / name).write_bytes(body)
                self.send({"name": name})
            case ["GET", "releases", "assets", name]:
                self.answer(200, (server.assets / name).read_bytes())
            case ["GET", "issues"]:
                self.send(server.issues)
            case ["POST", "issues"]:
                server.issues.append(json.loads(body) | {"number": len(server.issues) + 1})
                self.send({})
            case ["PATCH", "issues", number]:
                server.issues[int(number) - 1] |= json.loads(body)
                self.send({})
            case _:  # Pages among them, which a new repository does not have
                self.send({"message": "Not Found"}, 404)

    do_GET = do_POST = do_PATCH = handle_any

    def send(self, data, status=200):
        self.answer(status, json.dumps(data).encode(), Content_Type="application/json")

    def release(self):
        base = f"{self.server.url}/api/v3/repos/lab/attn/releases"
        assets = [
            {"name": file.name, "url": f"{base}/assets/{file.name}", "state": "uploaded"}
            for file in self.server.assets.iterdir()
        ]
        urls = {"url": f"{base}/1", "upload_url": f"{base}/1/assets{{?name,label}}"}
        return {"id": 1, "node_id": "R1", "assets": assets, **urls, **self.server.release}
