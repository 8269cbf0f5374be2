"""Certificates in files, as an operator would have them."""


class Authority:
    def __init__(self, folder, ca=None):
        import trustme  # only here, since a module with GPU tests imports this one

        folder.mkdir(exist_ok=True)
        self._folder, self._ca = folder, ca or trustme.CA()
        self.path = str(folder / "ca.pem")
        self._ca.cert_pem.write_to_path(self.path)

    def intermediate(self):
        return Authority(self._folder / "intermediate", self._ca.create_child_ca())

    def issue(self, stem, *names, **options):
        """The paths of a certificate, followed by its chain, and of its key."""
        leaf = self._ca.issue_cert(*names, **options)
        certificate, key = self._folder / f"{stem}.pem", self._folder / f"{stem}.key"
        certificate.write_bytes(b"".join(blob.bytes() for blob in leaf.cert_chain_pems))
        leaf.private_key_pem.write_to_path(key)
        return str(certificate), str(key)

    def for_server(self, stem="server", *names, **options):
        certificate, key = self.issue(stem, *(names or ["127.0.0.1"]), **options)
        return {"tls_cert": certificate, "tls_key": key}

    def for_client(self, **options):
        certificate, key = self.issue("client", "trainer@feedline.test", **options)
        return {"client_cert": certificate, "client_key": key}


def variables(**settings):
    return {f"FEEDLINE_{name.upper()}": str(value) for name, value in settings.items()}
