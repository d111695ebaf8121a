"""Everything that `make integration` needs from a network. It is fetched before any test runs.

A test may be inside the node's network namespace, which has no way out.
"""

from integration import servers
from integration.machine import software as tools
from integration.node import debian, engines, images, software


def fetch():
    software.root_filesystem()
    software.kubernetes()
    debian.bookworm()
    for release in software.LIBCUDA_RELEASES:
        software.libcuda(release)
    servers.program("weed")
    for build in (images.pause, images.python, images.servers, images.model, images.model_server):
        build()
    for build in (engines.llama_cpp, engines.gguf_model, tools.helm, tools.promtool, tools.libcriu):
        build()


if __name__ == "__main__":
    fetch()
