"""A BentoML service."""

import bentoml


@bentoml.service(workers=2)
class Doubler:
    @bentoml.api
    def double(self, number: int) -> int:
        return 2 * number
