"""In-memory S3 and GCS servers on loopback, for Arrow's real clients. Any request can be refused, delayed or held."""

from testbed.emulators.gcs import GcsEmulator
from testbed.emulators.s3 import S3Emulator
from testbed.emulators.server import BUCKET, Emulator, Request, Response

__all__ = ["BUCKET", "Emulator", "GcsEmulator", "Request", "Response", "S3Emulator"]
