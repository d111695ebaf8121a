"""A custom predictor, as KServe's guide has users write one."""

import kserve


class Doubler(kserve.Model):
    def __init__(self):
        super().__init__("doubler")
        self.ready = True

    async def predict(self, payload, headers=None):
        return {"predictions": [2 * number for number in payload["instances"]]}


if __name__ == "__main__":
    kserve.ModelServer().start([Doubler()])
