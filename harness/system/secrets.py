"""Keeps credentials out of whatever is logged or printed."""

import os
import re
import urllib.parse

_SECRET_NAME = re.compile(
    r"(^|_)(TOKEN|SECRET|PASSWORD|PASSWD|CREDENTIALS?|(API|ACCESS)_?KEY)(_|$)|^PGPASSWORD$"
)
_USER_IN_URI = re.compile(r"(?<=://)[^/\s]*@")
_IN_QUERY = re.compile(r"([?&](?:password|token|secret|api_key)=)[^&\s'\"]+", re.IGNORECASE)
_AS_SETTING = re.compile(r"(env\.vars\.(\w+)=)[^\s']+")
# A shorter value would be found in ordinary words and numbers.
_LEAST_CHARACTERS = 6


def holds_secret(variable: str, value: str) -> bool:
    return _is_secret_name(variable) or bool(_USER_IN_URI.search(value))


def _is_secret_name(variable: str) -> bool:
    return bool(_SECRET_NAME.search(variable.upper()))


def without_secrets(text: str) -> str:
    for secret in sorted(_known(), key=len, reverse=True):
        text = text.replace(secret, "***")
    text = _AS_SETTING.sub(lambda f: f"{f[1]}***" if _is_secret_name(f[2]) else f[0], text)
    return _IN_QUERY.sub(r"\1***", _USER_IN_URI.sub("", text))


def _known() -> set[str]:
    found = {value for name, value in os.environ.items() if _is_secret_name(name)}
    # A password may hold characters that end a URI's host, if its owner did not escape them.
    user = os.environ.get("MLFLOW_TRACKING_URI", "").partition("://")[2].rpartition("@")[0]
    password = user.partition(":")[2]
    found |= {password, urllib.parse.unquote(password)}
    return {each for each in found if len(each) >= _LEAST_CHARACTERS}
