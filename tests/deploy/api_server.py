"""A real kube-apiserver and etcd on 127.0.0.1, with a kubeconfig of their own. No controller or kubelet joins them."""

import contextlib
import json
import secrets
import subprocess
from pathlib import Path

import trustme
import yaml

from tests.deploy.manifests import helm, output_of
from tests.deploy.tools import tool
from tests.harness.certificates import Authority
from tests.harness.ports import free_port
from tests.harness.service import Daemon, eventually


class ApiServer(contextlib.ExitStack):
    def __init__(self, folder):
        super().__init__()
        self._folder, self._kubeconfig = folder, folder / "kubeconfig"

    def start(self):
        folder, token, port = self._folder, secrets.token_hex(16), free_port()
        store, peers = (f"http://127.0.0.1:{free_port()}" for _ in range(2))
        self._daemon(
            "etcd",
            data_dir=folder / "etcd",
            listen_client_urls=store,
            advertise_client_urls=store,
            listen_peer_urls=peers,
            initial_advertise_peer_urls=peers,
            initial_cluster=f"default={peers}",
            unsafe_no_fsync="true",
            log_level="warn",
        )
        authority = Authority(folder / "tls")
        certificate, key = authority.issue("server", "127.0.0.1", key_type=trustme.KeyType.RSA)
        (folder / "tokens.csv").write_text(f"{token},admin,admin,system:masters\n")
        server = self._daemon(
            "kube-apiserver",
            etcd_servers=store,
            bind_address="127.0.0.1",
            advertise_address="127.0.0.1",
            endpoint_reconciler_type="none",  # the others refuse a loopback address
            secure_port=port,
            tls_cert_file=certificate,
            tls_private_key_file=key,
            token_auth_file=folder / "tokens.csv",
            authorization_mode="RBAC",
            service_account_issuer="https://127.0.0.1",
            service_account_key_file=key,
            service_account_signing_key_file=key,
            service_cluster_ip_range="10.0.0.0/24",
        )
        cluster = {"server": f"https://127.0.0.1:{port}", "certificate-authority": authority.path}
        config = {
            "clusters": [{"name": "own", "cluster": cluster}],
            "users": [{"name": "admin", "user": {"token": token}}],
            "contexts": [{"name": "own", "context": {"cluster": "own", "user": "admin"}}],
            "current-context": "own",
        }
        self._kubeconfig.touch(0o600)
        self._kubeconfig.write_text(json.dumps(config))
        server.wait_for("Serving securely")
        eventually(lambda: self.kubectl("get", "--raw=/readyz").returncode == 0, 180)

    def kubectl(self, *arguments, objects=None):
        """`objects` are given as its file."""
        command = [tool("kubectl"), *arguments, *(["--filename=-"] if objects else [])]
        environment = {"HOME": str(self._folder), "KUBECONFIG": str(self._kubeconfig)}
        text = yaml.safe_dump_all(objects or [])
        return subprocess.run(command, env=environment, input=text, capture_output=True, text=True)

    def helm(self, *arguments, values=None):
        return output_of(helm(*arguments, values=values, kubeconfig=self._kubeconfig))

    def add_restricted_namespace(self, name):
        labels = {f"pod-security.kubernetes.io/{mode}": "restricted" for mode in ("enforce", "warn")}
        namespace = {"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": name, "labels": labels}}
        # A controller would make it, and no pod is admitted without it.
        account = {"apiVersion": "v1", "kind": "ServiceAccount", "metadata": {"name": "default", "namespace": name}}
        output_of(self.kubectl("create", objects=[namespace, account]))

    def add_monitoring_kinds(self):
        definitions = Path(__file__).with_name("monitoring_kinds.yaml")
        output_of(self.kubectl("create", "--filename", definitions))
        output_of(self.kubectl("wait", "--for=condition=Established", "--filename", definitions))

    def _daemon(self, name, **flags):
        arguments = [f"--{flag.replace('_', '-')}={value}" for flag, value in flags.items()]
        daemon = self.enter_context(Daemon(*arguments, program=[tool(name)]))
        self.callback(daemon.kill)  # an orderly stop takes seconds, and nothing is kept
        return daemon
