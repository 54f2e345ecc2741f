"""As much of GCS's JSON API as Arrow uses, including the ``includeTrailingDelimiter`` by which it finds folders."""

import json
import re
import uuid
from typing import Any

from testbed.emulators.server import BUCKET, Emulator, Request, Response, ranged


class GcsEmulator(Emulator):
    def __init__(self) -> None:
        super().__init__()
        self._uploads: dict[str, tuple[str, bytearray]] = {}

    def uri(self, key: str) -> str:
        # The client's own retries would last 15 minutes.
        return f"gs://anonymous@{BUCKET}/{key}?scheme=http&retry_limit_seconds=1&endpoint_override={self.endpoint}"

    @staticmethod
    def error(status: int, message: str) -> Response:
        return _json({"error": {"code": status, "message": message}}, status)

    def answer(self, request: Request) -> Response:
        route = re.fullmatch(rf"(/upload)?/storage/v1/b/{BUCKET}(/o)?(?:/(.+))?", request.path)
        if route is None:
            return self.error(404, "The specified bucket does not exist.")
        is_upload, of_objects, key = route.groups()
        if is_upload:
            return self._continue(request) if "upload_id" in request.query else self._insert(request)
        if not of_objects:
            return _json({"name": BUCKET})
        if key is None:
            return self._list(request.query)
        if (data := self.objects.get(key)) is None:
            return self.error(404, f"No such object: {BUCKET}/{key}")
        if request.method == "DELETE":
            self.objects.pop(key, None)
            return Response(204)
        if request.query.get("alt") == "media":
            return ranged(data, request, {"x-goog-generation": "1"})
        return _json(_described(key, len(data)))

    def _insert(self, request: Request) -> Response:
        if request.query["uploadType"] == "resumable":
            key = request.query.get("name") or json.loads(request.body)["name"]
            self._uploads[upload := uuid.uuid4().hex] = key, bytearray()
            return Response(headers={"Location": f"http://{self.endpoint}{request.path}?upload_id={upload}"})
        parts = request.body.split(f"--{request.headers.get_boundary()}".encode())[1:3]
        description, data = (part.partition(b"\r\n\r\n")[2].removesuffix(b"\r\n") for part in parts)
        key = request.query.get("name") or json.loads(description)["name"]
        if request.query.get("ifGenerationMatch") == "0" and key in self.objects:
            return self.error(412, "At least one of the pre-conditions you specified did not hold.")
        self.objects[key] = data
        return _json(_described(key, len(data)))

    def _continue(self, request: Request) -> Response:
        key, data = self._uploads[request.query["upload_id"]]
        span, _, total = request.headers["Content-Range"].removeprefix("bytes ").partition("/")
        if span != "*":
            data[int(span.partition("-")[0]) :] = request.body
        if total != str(len(data)):
            return Response(308, headers={"Range": f"bytes=0-{len(data) - 1}"} if data else {})
        self.objects[key] = bytes(data)
        return _json(_described(key, len(data)))

    def _list(self, query: dict[str, str]) -> Response:
        prefix, delimiter, after = (query.get(name, "") for name in ("prefix", "delimiter", "pageToken"))
        sizes, prefixes, token = self.page(prefix, delimiter, after)
        if query.get("includeTrailingDelimiter") == "true":
            sizes |= {marker: 0 for marker in prefixes if marker in self.objects}
        items = [_described(key, size) for key, size in sorted(sizes.items())]
        return _json({"items": items, "prefixes": prefixes, **({"nextPageToken": token} if token else {})})


def _described(key: str, size: int) -> dict[str, Any]:
    marker = {"metadata": {"arrow/gcsfs": "directory"}} if key.endswith("/") else {}
    return {"bucket": BUCKET, "name": key, "size": str(size), "generation": "1", **marker}


def _json(content: dict[str, Any], status: int = 200) -> Response:
    return Response(status, json.dumps(content).encode(), {"Content-Type": "application/json"})
