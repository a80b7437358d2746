"""The routes that operators read: probes, metrics and the cluster's status."""

from fastapi import FastAPI, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from common.protocol.ledger import WEIGHTS
from router.api.http.metrics import Metrics
from router.api.http.transport import error_response, json_response
from router.fleet.placement import Fleet, Peer
from router.requests.calls import Calls
from splitfill.settings import Settings


def add_routes(app: FastAPI, calls: Calls, settings: Settings) -> None:
    model, dispatcher = calls.model, calls.dispatcher

    @app.get("/health")  # clients take a 200 from it to mean ready
    @app.get("/health_generate")  # SGLang's
    @app.get("/ready")
    async def ready() -> Response:
        obstacle = calls.obstacle()
        return error_response(503, obstacle) if obstacle else json_response({"status": "ready"})

    @app.get("/live")
    async def live() -> Response:
        return json_response({"status": "live"})

    @app.get("/metrics")
    async def metrics() -> Response:
        return Response(generate_latest(Metrics(calls)), media_type=CONTENT_TYPE_LATEST)

    @app.get("/status")
    async def status() -> Response:
        return json_response(
            {
                "model": model.name,
                "ready": calls.obstacle() is None,
                "paused": dispatcher.fleet.ledger.pause or None,
                "weight_version": dispatcher.fleet.weight_version,
                "requests": dispatcher.open_requests,
                "grpc_port": settings.grpc_port,
                "grpc_tls": bool(settings.tls_cert),
                "prompt_tokens": calls.statistics.prompt_tokens,
                "cached_tokens": calls.statistics.cached_tokens,
                "output_tokens": calls.statistics.output_tokens,
                "kv_transfer_bytes": dispatcher.kv_transfer_bytes,
                "kv_saved_bytes": dispatcher.kv_saved_bytes,
                "retractions": dispatcher.retractions,
                "worker_losses": dispatcher.worker_losses,
                "workers": [_worker_status(peer, dispatcher.fleet) for peer in dispatcher.fleet.peers],
            }
        )


def _worker_status(peer: Peer, fleet: Fleet) -> dict[str, object]:
    identity = peer.identity
    return {
        "role": peer.role,
        "address": peer.address,
        "pids": [] if peer.problem else identity.pids,
        "problem": peer.problem or peer.load.update_error or None,
        **{name: value for name, value in peer.load._asdict().items() if name not in ("update_error", "failed_stamp")},
        "kv_pages_total": identity.kv_pages,
        "kv_page_tokens": identity.page_tokens,
        "kv_bytes_per_token": identity.kv_bytes_per_token,
        "weight_version": None if WEIGHTS in peer.behind else fleet.version_on(peer) or None,
    }
