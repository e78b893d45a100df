"""Keeps credentials out of whatever is logged or printed."""

import functools
import os
import re
import urllib.parse

_SECRET_NAME = re.compile(
    r"(^|_)(TOKEN|SECRET|PASSWORD|PASSWD|PASSPHRASE|CREDENTIALS?|(API|ACCESS|PRIVATE)_?KEY)(_|$)"
    r"|(^|_)AUTH$|^PGPASSWORD$"
)
_USER_IN_URI = re.compile(r"(?<=://)[^/\s]*@")
_IN_QUERY = re.compile(r"([?&](?:password|token|secret|api_key)=)[^&\s'\"]+", re.IGNORECASE)
_VALUE = r"""(?:'[^']*'|"[^"]*"|[^$\s'"][^\s']*)"""
# As a setting, in the dict of that setting, or as a shell assigns it. $NAME gives nothing away.
_ASSIGNED = re.compile(rf"((?:env\.vars\.(\w+)|\b([A-Z][A-Z0-9_]*))=){_VALUE}")
_IN_A_DICT = re.compile(r"""([{,]\s*(\w+)\s*:\s*)(?:'[^']*'|"[^"]*"|[^,}]*)""")
# Tokens whose makers have given them a form of their own.
_RECOGNISED = re.compile(
    r"\b(hf_[A-Za-z0-9]{30,}|gh[pousr]_[A-Za-z0-9]{36,}|glpat-[\w-]{20,}|AKIA[A-Z0-9]{16}"
    r"|dapi[0-9a-f]{32})"
)
# A shorter value would be found in ordinary words and numbers.
_LEAST_CHARACTERS = 6
_LEAST_IN_A_TOKEN = 8


def holds_secret(variable: str, value: str) -> bool:
    return _is_secret_name(variable) or bool(_USER_IN_URI.search(value) or _IN_QUERY.search(value))


def holds_token(text: str) -> bool:
    return without_tokens(text) != text


@functools.lru_cache(maxsize=4096)
def _is_secret_name(variable: str) -> bool:
    return bool(_SECRET_NAME.search(variable.upper()))


def without_tokens(text: str) -> str:
    """Hides only what cannot be an ordinary word or path, so it is safe for code and records."""
    for secret in sorted(filter(_is_token, _known()), key=len, reverse=True):
        text = text.replace(secret, "***")
    return _RECOGNISED.sub("***", text)


def _is_token(secret: str) -> bool:
    is_mixed = re.search(r"\d", secret) and re.search("[A-Za-z]", secret)
    is_long = len(secret) >= (_LEAST_IN_A_TOKEN if is_mixed else 2 * _LEAST_IN_A_TOKEN)
    return is_long and not secret.startswith(("/", "~"))


def without_secrets(text: str) -> str:
    for secret in sorted(_known(), key=len, reverse=True):
        text = text.replace(secret, "***")
    text = _ASSIGNED.sub(lambda f: f"{f[1]}***" if _is_secret_name(f[2] or f[3]) else f[0], text)
    if "env.vars" in text:
        text = _IN_A_DICT.sub(lambda f: f"{f[1]}***" if _is_secret_name(f[2]) else f[0], text)
    return _IN_QUERY.sub(r"\1***", _USER_IN_URI.sub("", _RECOGNISED.sub("***", text)))


def without_secret_value(argument: str) -> str:
    """Hides any secret in one KEY=VALUE as it was typed, whose value may hold spaces."""
    key, _, _ = argument.partition("=")
    is_secret = key.lstrip("+").startswith("env.vars.") and _is_secret_name(key.rpartition(".")[2])
    return f"{key}=***" if is_secret else without_secrets(argument)


def _known() -> set[str]:
    secrets = {os.environ[name] for name in os.environ if _is_secret_name(name)}
    # A password may hold characters that end a URI's host, if its owner did not escape them.
    user = os.environ.get("MLFLOW_TRACKING_URI", "").partition("://")[2].rpartition("@")[0]
    password = user.partition(":")[2]
    secrets |= {password, urllib.parse.unquote(password)}
    return {each for each in secrets if len(each) >= _LEAST_CHARACTERS}
