"""AWS Signature Version 4, for the one kind of request that reads or lists: a GET with no body.

All but the path is the same for a whole batch, so a signature takes two hashes.
"""

import hashlib
import hmac
import time

_ALGORITHM = "AWS4-HMAC-SHA256"
_EMPTY_BODY = hashlib.sha256().hexdigest()


class Signer:
    """S3 accepts its signatures for 15 minutes from `now`."""

    def __init__(self, key_id: str, secret: str, token: str | None, region: str, host: str, now: float) -> None:
        self.made = now
        stamp = time.strftime("%Y%m%dT%H%M%SZ", time.gmtime(now))
        scope = f"{stamp[:8]}/{region}/s3/aws4_request"
        self._key = f"AWS4{secret}".encode()
        for part in scope.split("/"):
            self._key = hmac.digest(self._key, part.encode(), "sha256")
        signed = {"host": host, "x-amz-content-sha256": _EMPTY_BODY, "x-amz-date": stamp}
        if token:
            signed["x-amz-security-token"] = token
        names = ";".join(signed)
        self._headers = [f"{name}:{value}" for name, value in signed.items()]
        self._after_path = "\n".join(["", *self._headers, "", names, _EMPTY_BODY])
        self._before_hash = f"{_ALGORITHM}\n{stamp}\n{scope}\n"
        self._claim = f"Authorization: {_ALGORITHM} Credential={key_id}/{scope}, SignedHeaders={names}, Signature="

    def headers(self, path: str, query: str = "") -> list[str]:
        """Both are percent-encoded, as they will be sent, and the query is sorted."""
        request = hashlib.sha256(f"GET\n{path}\n{query}{self._after_path}".encode()).hexdigest()
        # Not hmac.digest, which lets go of the GIL.
        signature = hmac.new(self._key, (self._before_hash + request).encode(), "sha256").hexdigest()
        return [*self._headers, self._claim + signature]
