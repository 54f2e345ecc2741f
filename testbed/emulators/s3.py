"""As much of S3's API as Arrow uses. ``testbed.s3`` runs a real server, which cannot be made to misbehave."""

import uuid
from xml.etree import ElementTree
from xml.sax.saxutils import escape

from testbed.emulators.server import BUCKET, Emulator, Request, Response, ranged

_HEADERS = {"ETag": '"0"', "Last-Modified": "Thu, 01 Jan 2026 00:00:00 GMT"}


class S3Emulator(Emulator):
    """``uploads`` holds the parts of each multipart upload that has not been completed."""

    def __init__(self) -> None:
        super().__init__()
        self.uploads: dict[str, dict[int, bytes]] = {}

    def uri(self, key: str, user: str = "key:secret") -> str:
        return f"s3://{user}@{BUCKET}/{key}?scheme=http&region=us-east-1&endpoint_override={self.endpoint}"

    @staticmethod
    def error(status: int, code: str, message: str = "") -> Response:
        return Response(status, _xml("Error", _fields(Code=code, Message=message)))

    @staticmethod
    def refuse_each(request: Request, message: str) -> Response:
        """A bulk deletion succeeds as a request, and lists the keys that it left."""
        errors = (_fields(Key=key, Code="AccessDenied", Message=message) for key in _texts(request, "Key"))
        return Response(200, _xml("DeleteResult", "".join(f"<Error>{error}</Error>" for error in errors)))

    def answer(self, request: Request) -> Response:
        bucket, _, key = request.path[1:].partition("/")
        if bucket != BUCKET:
            return self.error(404, "NoSuchBucket", "The specified bucket does not exist")
        if "uploads" in request.query or "uploadId" in request.query:
            return self._multipart(request, key)
        if "delete" in request.query:
            for each in _texts(request, "Key"):
                self.objects.pop(each, None)
            return Response(200, _xml("DeleteResult", ""))
        if not key:
            return self._list(request.query) if request.method == "GET" else Response()
        if request.method == "PUT":
            self.objects[key] = request.body
            return Response(headers=_HEADERS)
        if request.method == "DELETE":
            self.objects.pop(key, None)
            return Response(204)
        data = self.objects.get(key)
        return self.error(404, "NoSuchKey") if data is None else ranged(data, request, _HEADERS)

    def _multipart(self, request: Request, key: str) -> Response:
        if "uploads" in request.query:
            self.uploads[upload := uuid.uuid4().hex] = {}
            return Response(200, _xml("InitiateMultipartUploadResult", _fields(Key=key, UploadId=upload)))
        if (upload := request.query["uploadId"]) not in self.uploads:
            return self.error(404, "NoSuchUpload", "The specified upload does not exist.")
        if request.method == "PUT":
            self.uploads[upload][int(request.query["partNumber"])] = request.body
            return Response(headers=_HEADERS)
        parts = self.uploads.pop(upload)
        if request.method == "DELETE":
            return Response(204)
        self.objects[key] = b"".join(parts[int(number)] for number in _texts(request, "PartNumber"))
        return Response(200, _xml("CompleteMultipartUploadResult", _fields(Key=key, ETag='"0"')))

    def _list(self, query: dict[str, str]) -> Response:
        prefix, delimiter, after = (query.get(name, "") for name in ("prefix", "delimiter", "continuation-token"))
        sizes, prefixes, token = self.page(prefix, delimiter, after, int(query.get("max-keys", 1000)))
        content = [
            _fields(KeyCount=len(sizes) + len(prefixes), IsTruncated=str(bool(token)).lower()),
            _fields(NextContinuationToken=token) if token else "",
            *(f"<Contents>{_fields(Key=key, Size=size)}</Contents>" for key, size in sizes.items()),
            *(f"<CommonPrefixes>{_fields(Prefix=each)}</CommonPrefixes>" for each in prefixes),
        ]
        return Response(200, _xml("ListBucketResult", "".join(content)))


def _fields(**values: object) -> str:
    return "".join(f"<{name}>{escape(str(value))}</{name}>" for name, value in values.items())


def _xml(root: str, content: str) -> bytes:
    return f'<?xml version="1.0" encoding="UTF-8"?><{root}>{content}</{root}>'.encode()


def _texts(request: Request, tag: str) -> list[str]:
    return [element.text or "" for element in ElementTree.fromstring(request.body).iterfind(f".//{{*}}{tag}")]
