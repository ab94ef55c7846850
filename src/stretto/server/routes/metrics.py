"""/metrics, for Prometheus."""

from prometheus_client.core import Metric
from starlette.requests import Request
from starlette.responses import Response

from stretto.server.core.service import Service
from stretto.server.router import Router
from stretto.server.watch.load import cache_use
from stretto.server.watch.metrics import render

router = Router()


@router.get("/metrics")
async def metrics(request: Request) -> Response:
    service = Service.of(request)
    cache = await cache_use(service.fleet)
    text = render(dict(await service.everywhere(own_metrics)), cache, service.fleet.figures())
    return Response(text, media_type="text/plain; version=0.0.4")


async def own_metrics(service: Service) -> tuple[str, list[Metric]]:
    statuses = (status for each in service.traffic if (status := each.status))
    return service.fronts.name, service.metrics.own(statuses, service.fleet.figures())
