"""A capture and a restore without the loader, and without custom storage if the driver has it."""

from integration.gpu_kit import product, proxy, steps
from warmpod.gpu import support


def stage(run):
    if not product.set_up(run):
        return
    variants = {"no loader": {"memory_loader": False}}
    if support.release(proxy.inventory(run).driver) >= support.CUSTOM_STORAGE:
        variants = {"no custom storage": {"gpu_custom_storage": False}, **variants}
    for name, settings in variants.items():
        node = product.Node(run, **settings)
        if product.capture(run, node, f", {name}"):
            product.restore(run, node, f"restore, {name}")
        with run.step(f"remove the pods, {name}", 20, observes=True):
            node.remove()


if __name__ == "__main__":
    steps.run(stage)
