"""Keeps credentials out of everything that is printed, logged or stored as text."""

import functools
import os
import re
import traceback
from collections.abc import Mapping, Sequence
from typing import Any
from urllib.parse import quote, unquote

from ray_resilience import errors

HIDDEN = "***"

# A shorter one would be found inside ordinary words. It is still hidden where it stands in a URI.
_SHORTEST = 8
_VARIABLES = (
    "AWS_ACCESS_KEY_ID",
    "AWS_SECRET_ACCESS_KEY",
    "AWS_SESSION_TOKEN",
    "AZURE_CLIENT_SECRET",
    "AZURE_STORAGE_ACCOUNT_KEY",
    "AZURE_STORAGE_SAS_TOKEN",
    "HF_TOKEN",
    "RAY_AUTH_TOKEN",
)
_SECRET_OPTION = re.compile(r"secret|token|password|credential|connection_string|(^|_)key(_id)?$", re.IGNORECASE)
_PUBLIC_PARAMETER = re.compile(r"region|scheme|endpoint_override|allow_\w+|retry_limit_seconds|project_id")
# An unescaped password may hold "/" and "@", so it runs to the last "@". A mistyped URI has only one slash.
_USER = re.compile(r"(?:(?<=://)|(?<=:/)(?!/))(?:[^\s/:]*:\S*|(?!anonymous@)[^\s/]+)(?=@)")
_WITH_CONTAINER = re.compile(r"(?:abfs|wasb)s?://")  # Azure's stands where others have the user.
_URI = re.compile(r":/\S+")
_PARAMETER = re.compile(r"(?<=[?&#])([^\s?&#=]+)=([^\s&'\"]*[^\s&'\".,:;)])")
_LABELLED = re.compile(
    r"((?:secret.?(?:access.?)?key|(?:session|security|access|sas).?token|account.?key|password)['\"]?\s*[=:]\s*['\"]?"
    r"|\bBearer )[^\s'\",;&]+",
    re.IGNORECASE,
)

_known: frozenset[str] = frozenset()


def remember_options(options: Mapping[str, Any]) -> None:
    """Hide the credentials among a file system's options from now on. A server may echo them in an error."""
    for name, value in options.items():
        if isinstance(value, Mapping):
            remember_options(value)
        elif isinstance(value, str) and _SECRET_OPTION.search(str(name)):
            _remember(value)


def remember_uri(uri: str) -> None:
    """Hide a URI's credentials from now on, wherever they turn up."""
    for user in _USER.findall(re.sub(r"\s", "%20", uri)):
        if ":" in user or not _WITH_CONTAINER.match(uri):
            _remember(user, *user.split(":", 1))
    if "://" in uri:
        _remember(*(value for name, value in _PARAMETER.findall(uri) if not _is_public(name, value)))


def redact(text: str) -> str:
    return _redact(_secrets(), text)


def _secrets() -> list[str]:
    values = {*_known, *(os.environ.get(name, "") for name in _VARIABLES)}
    return sorted((value for value in values if len(value) >= _SHORTEST), key=len, reverse=True)


def _redact(secrets: Sequence[str], text: str) -> str:
    for secret in secrets:
        text = text.replace(secret, HIDDEN)
    return _redact_by_shape(text)


def _redact_by_shape(text: str) -> str:
    text = _URI.sub(lambda uri: _PARAMETER.sub(_hide_parameter, _USER.sub(HIDDEN, uri[0])), text)
    return _LABELLED.sub(rf"\1{HIDDEN}", text)


def redact_data(data: Any) -> Any:
    """Redact every string in what JSON can hold. A field keeps its name, even if a user is called the same."""
    # The events of all ranks repeat a few strings.
    in_key, in_value = functools.cache(_redact_by_shape), functools.cache(functools.partial(_redact, _secrets()))

    def visit(item: Any) -> Any:
        if isinstance(item, dict):
            return {in_key(key) if isinstance(key, str) else key: visit(value) for key, value in item.items()}
        if isinstance(item, list | tuple):
            return [visit(each) for each in item]
        return in_value(item) if isinstance(item, str) else item

    return visit(data)


def explain(error: BaseException) -> str:
    return redact(errors.explain(error))


def as_cause(error: BaseException) -> BaseException | None:
    """Return the error for ``raise ... from``, or None if its traceback would show a secret."""
    shown = "".join(traceback.format_exception(error))
    return error if redact(shown) == shown else None


def _remember(*values: str) -> None:
    global _known
    _known |= {form for value in values for form in (value, unquote(value), quote(unquote(value), safe=""))}


def _is_public(name: str, value: str) -> bool:
    return _PUBLIC_PARAMETER.fullmatch(name) is not None and "@" not in unquote(value)


def _hide_parameter(match: re.Match[str]) -> str:
    return match[0] if _is_public(match[1], match[2]) else f"{match[1]}={HIDDEN}"
