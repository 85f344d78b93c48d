"""How AWS's requests are signed and its replies are written."""

import hashlib
import hmac
import re
from xml.etree import ElementTree
from xml.sax.saxutils import escape

from tests.fakes.server import Reply

_AUTHORIZATION = re.compile(
    r"AWS4-HMAC-SHA256 Credential=([^/]+)/([^,]+), SignedHeaders=([^,]+), Signature=([0-9a-f]+)"
)


def signer_of(call):
    """The access key, region and service that a request names."""
    found = _AUTHORIZATION.fullmatch(call.headers.get("Authorization", ""))
    return (found[1], *found[2].split("/")[1:3]) if found else (None, None, None)


def is_signed_with(call, secret):
    _, scope, names, signature = _AUTHORIZATION.fullmatch(call.headers["Authorization"]).groups()
    headers = "".join(f"{name}:{' '.join(call.headers.get(name, '').split())}\n" for name in names.split(";"))
    request = "\n".join(
        [call.method, call.path, "", headers, names, hashlib.sha256(call.raw_body).hexdigest()]
    )
    text = [
        "AWS4-HMAC-SHA256",
        call.headers["X-Amz-Date"],
        scope,
        hashlib.sha256(request.encode()).hexdigest(),
    ]
    key = f"AWS4{secret}".encode()
    for part in (*scope.split("/"), "\n".join(text)):
        key = hmac.digest(key, part.encode(), "sha256")
    return key.hex() == signature


def as_xml(value):
    if isinstance(value, dict):
        return "".join(f"<{name}>{as_xml(it)}</{name}>" for name, it in value.items())
    return (
        "".join(f"<item>{as_xml(it)}</item>" for it in value)
        if isinstance(value, list)
        else escape(str(value))
    )


def xml_reply(status, value):
    return Reply(status, as_xml(value).encode(), {"Content-Type": "text/xml"})


def parse_xml(body):
    return ElementTree.fromstring(re.sub(rb' xmlns="[^"]*"', b"", body))


def put(element, **fields):
    """Replaces those children. None removes one."""
    for name, value in fields.items():
        for old in element.findall(name):
            element.remove(old)
        if value is not None:
            element.append(ElementTree.fromstring(as_xml({name: value})))
