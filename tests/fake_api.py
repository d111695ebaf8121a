"""An API server's answers, as a node gets them."""

import base64

from warmpod.kube import facts
from warmpod.kube.api import ApiError


class FakeApi:
    kubeconfig = "/kubeconfig"

    def __init__(self, **namespaces):
        """Takes the uid of each namespace."""
        self.namespaces, self.secrets, self.may_read, self.outage = namespaces, {}, True, None

    def get(self, path):
        *_, place, kind, name = path.split("/")
        if kind == "services":
            return {"metadata": {"uid": "cluster"}}
        if self.outage:
            raise self.outage
        if kind == "serviceaccounts":
            return {"metadata": {"uid": f"{place} {name}"}}
        if kind == "secrets":
            if (values := self.secrets.get(f"{place}/{name}")) is None:
                raise ApiError("forbidden", 403)
            return {"data": {key: base64.b64encode(value) for key, value in values.items()}}
        if not self.may_read:
            raise ApiError("forbidden", 403)
        return {"metadata": {"uid": self._namespace(name)}}

    def call(self, method, path, body):
        assert (method, path.partition("?")[2]) == ("POST", "dryRun=All")
        return {"in": self._namespace(body["involvedObject"]["namespace"])}

    def _namespace(self, name):
        if name not in self.namespaces:
            raise ApiError(f'namespaces "{name}" not found', 404)
        return self.namespaces[name]

    def digests(self, namespace, **values):
        """Of the Secret `hub`, which it now holds."""
        self.secrets[f"{namespace}/hub"] = values
        return facts.secret(self.get, namespace, "hub")
