"""Remove the taint that keeps pods off a new node until warmpod is installed."""

import http

import tenacity

from warmpod.api.errors import WarmpodError, printable
from warmpod.api.settings import Settings
from warmpod.kube.api import MERGE, Api, ApiError, path_of


def remove(settings: Settings, key: str, token: str) -> bool:
    """A node may not change its own taints, so this takes a service account's token."""
    own, other = Api(settings), Api(settings, token)

    @tenacity.retry(
        retry=tenacity.retry_if_exception(
            lambda error: getattr(error, "code", None) in (0, http.HTTPStatus.CONFLICT)
        ),
        wait=tenacity.wait_fixed(1),
        stop=tenacity.stop_after_attempt(20),
        reraise=True,
    )
    def attempt() -> bool:
        node = own.call("GET", path := path_of("nodes", name=own.node_name()))
        taints = node["spec"].get("taints", [])
        if (kept := [taint for taint in taints if taint["key"] != key]) == taints:
            return False
        version = {"resourceVersion": node["metadata"]["resourceVersion"]}
        other.call("PATCH", path, {"metadata": version, "spec": {"taints": kept}}, MERGE)
        return True

    try:
        return attempt()
    except ApiError as error:
        raise WarmpodError(
            f"The taint {printable(key)} was not removed: {printable(str(error))}",
            "The token's service account needs the verb patch on the resource nodes.",
        ) from None
