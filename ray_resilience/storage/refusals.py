"""Tells a store's refusal from an outage. Arrow's S3 client gives every error as text in a plain ``OSError``."""

import errno
import re

_DENIED = (
    r"access.?denied|permission.?denied|forbidden|not authorized|read-only file system|all.?access.?disabled"
    r"|method.?not.?allowed|account.?problem|authorization(permission)?(failure|mismatch)|http status 40[35]"
)
_UNKNOWN_USER = (
    r"invalid.?(access.?key|client.?token|token|security|credentials|grant)|signature.?does.?not.?match"
    r"|expired.?token|token (has |is )?expired|token.?refresh.?required|missing.?authentication|unauthenticated"
    r"|unauthorized|authentication.?failed|unable to locate credentials|time.?too.?skewed|http status 401"
)
_WRONG_REGION = (
    r"permanent.?redirect|http status 301|authorization.?header.?malformed|illegal.?location.?constraint"
    r"|using the specified endpoint|the configured region is"
)
_NO_BUCKET = r"no.?such.?bucket|invalid.?bucket.?name|bucket\W+(is not valid|not found|does not exist)"

_ACCESS_REMEDY = "Check that the bucket or folder exists and that this node's credentials may list, read and write it."
_REMEDIES = {
    _WRONG_REGION: "Give the bucket's own region, as in s3://bucket/runs?region=eu-west-1.",
    _UNKNOWN_USER: "Renew this node's credentials, and check its clock.",
    f"{_DENIED}|{_NO_BUCKET}": _ACCESS_REMEDY,
}


def remedy_for(error: BaseException, root: str) -> str | None:
    """Return what to do about a refusal, or None if the error may pass by itself."""
    # A run may be called "forbidden-words".
    text = re.sub(r"(?<!\w)'[^'\s]*'", "", str(error))
    text = re.sub(rf"(?<!\w){re.escape(root)}(?!\w)\S*", "", text) if root else text
    for pattern, remedy in _REMEDIES.items():
        if re.search(pattern, text, re.IGNORECASE):
            return remedy
    is_denied = isinstance(error, PermissionError) or getattr(error, "errno", None) == errno.EROFS
    return _ACCESS_REMEDY if is_denied else None
