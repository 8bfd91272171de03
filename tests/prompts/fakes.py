"""A fake text encoder and a mock LLM server."""

import json
import threading
import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import torch
from torch.nn.functional import normalize


class FakeEncoder:
    """Maps each string to a fixed random unit vector, or to its entry in `embeddings`."""

    def __init__(self, embeddings: dict[str, torch.Tensor] | None = None, dimension: int = 64):
        self.embeddings, self.dimension, self.calls = dict(embeddings or {}), dimension, []

    def __call__(self, texts: Sequence[str]) -> torch.Tensor:
        self.calls.append(list(texts))
        for text in set(texts) - set(self.embeddings):
            seed = torch.Generator().manual_seed(zlib.crc32(ascii(text).encode()))
            self.embeddings[text] = torch.randn(self.dimension, generator=seed)
        return normalize(torch.stack([self.embeddings[text] for text in texts]))

    def encode_text(self, text: str) -> torch.Tensor:
        return self([text])[0]


@dataclass
class Request:
    path: str
    headers: dict[str, str]
    body: dict

    @property
    def data(self) -> dict:
        return json.loads(self.body["messages"][1]["content"])

    @property
    def kind(self) -> str:
        if "siblings" in self.data:
            return "features"
        return "lookalikes" if "count" in self.data else "groups"

    @property
    def format(self) -> str | None:
        return self.body.get("response_format", {}).get("type")


@dataclass
class Response:
    body: object
    status: int = 200
    headers: dict[str, str] = field(default_factory=dict)


def make_completion(content: object, finish_reason: str = "stop") -> Response:
    text = content if isinstance(content, str | None) else json.dumps(content)
    message = {"role": "assistant", "content": text}
    return Response({"choices": [{"index": 0, "message": message, "finish_reason": finish_reason}]})


def make_error(status: int, message: str, **headers: str) -> Response:
    return Response({"error": {"message": message}}, status, headers)


def build_valid_reply(request: Request) -> dict:
    """Group by a name's first letter, and build features from the name and the id."""
    classes = request.data["classes"]
    if request.kind == "lookalikes":
        return {"lookalikes": [f"toy {row['name'][:20]}" for row in classes]}
    if request.kind == "groups":
        letters = dict.fromkeys(row["name"][0] for row in classes)
        return {
            "groups": [
                {"name": f"{x} things", "ids": [r["id"] for r in classes if r["name"][0] == x]}
                for x in letters
            ]
        }
    return {
        "classes": [
            {
                "id": row["id"],
                "features": [
                    f"a {row['name'][:20]} mark {row['id']}{chr(97 + n)}"
                    for n in range(row["count"])
                ],
            }
            for row in classes
        ]
    }


class MockServer(ThreadingHTTPServer):
    """Serves the OpenAI protocol on a free loopback port. `override` may replace any response."""

    request_queue_size = 64

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.requests: list[Request] = []
        self.override: Callable[[Request], Response | None] = lambda request: None
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def get_requests(self, kind: str) -> list[Request]:
        return [request for request in self.requests if request.kind == kind]


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["content-length"])))
        request = Request(self.path, {k.lower(): v for k, v in self.headers.items()}, body)
        self.server.requests.append(request)
        response = self.server.override(request) or make_completion(build_valid_reply(request))
        if response.status == 0:
            return  # Close the connection without a response.
        payload = response.body if isinstance(response.body, str) else json.dumps(response.body)
        self.send_response(response.status)
        self.send_header("content-type", "application/json")
        self.send_header("content-length", str(len(payload.encode())))
        for name, value in response.headers.items():
            self.send_header(name.replace("_", "-"), value)
        self.end_headers()
        self.wfile.write(payload.encode())

    def log_message(self, *args):
        pass
