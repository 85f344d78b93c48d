"""The lab's API as its administrator. It shares no code with the client under test."""

import httpx


class Refused(AssertionError):
    def __init__(self, reply):
        super().__init__(f"{reply.request.method} {reply.url.path}: {reply.status_code} {reply.text[:1000]}")
        self.status = reply.status_code


class AdminApi:
    """Takes REST paths and plain dicts, and raises `Refused` on an error reply. Safe across threads."""

    def __init__(self, server, tls, token):
        self._http = httpx.Client(
            base_url=server,
            verify=tls,
            headers={"Authorization": f"Bearer {token}"},
            timeout=120,
            trust_env=False,
        )

    def get(self, path, **params):
        return self._send("GET", path, params=params)

    def items(self, path, **params):
        return self.get(path, **params)["items"]

    def exists(self, path):
        """False too while the server is down."""
        try:
            return self._http.get(path).is_success
        except httpx.TransportError:
            return False

    def create(self, collection, body):
        return self._send("POST", collection, json=body)

    def patch(self, path, body):
        """A JSON merge patch. For a status, end the path in `/status`."""
        return self._send("PATCH", path, json=body, headers={"Content-Type": "application/merge-patch+json"})

    def delete(self, path, grace=0, **params):
        """An object or a collection. One that is already gone is no error."""
        options = {"gracePeriodSeconds": grace, "propagationPolicy": "Background"}
        reply = self._http.request("DELETE", path, json=options, params=params)
        if reply.is_error and reply.status_code != 404:
            raise Refused(reply)

    def close(self):
        self._http.close()

    def _send(self, method, path, **request):
        reply = self._http.request(method, path, **request)
        if reply.is_error:
            raise Refused(reply)
        return reply.json()
