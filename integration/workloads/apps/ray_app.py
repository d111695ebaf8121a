"""A Ray Serve application with two deployments, one of which calls the other."""

from ray import serve


@serve.deployment(ray_actor_options={"num_cpus": 0})
class Doubler:
    def double(self, number):
        return 2 * number


@serve.deployment(ray_actor_options={"num_cpus": 0})
class Front:
    def __init__(self, doubler):
        self.doubler = doubler

    async def __call__(self, request):
        return {"double": await self.doubler.double.remote(int(request.query_params["number"]))}


if __name__ == "__main__":
    serve.start(http_options={"host": "0.0.0.0"})
    serve.run(Front.bind(Doubler.bind()), blocking=True)
