"""The routes."""

import asyncio
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Annotated

from fastapi import Depends, FastAPI, Query, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import HTMLResponse
from fastapi.security import HTTPBearer
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4

from pnps.distribution import get_version
from pnps.pages import render_page
from pnps.results import Predictor
from pnps.serve.authentication import BearerTokenMiddleware, validate_token
from pnps.serve.deployment import Deployment
from pnps.serve.limits import Limits, Quota, RequestError
from pnps.serve.metrics import Metrics
from pnps.serve.schema import Health, Row, describe_errors, describe_request_body
from pnps.serve.uploads import ErrorResponse, Upload

_DEFAULT_LIMITS = Limits()


def create_app(
    detector: Predictor,
    false_alarm_rate: float | None = None,
    limits: Limits = _DEFAULT_LIMITS,
    *,
    token: str | None = None,
) -> FastAPI:
    """Create an ASGI application that scores uploaded images.

    Args:
        detector: A `Detector`, or any other `Predictor`.
        false_alarm_rate: The fraction of known images to flag. None selects the detector's own.
        limits: The limits of a request and of the queue.
        token: A bearer token that every route but /health requires. None requires none.

    Returns:
        A FastAPI application, to mount or to run.

    Raises:
        PnpsError: `false_alarm_rate` or `token` is invalid, or the detector cannot run.
    """
    app = FastAPI(
        title="pnps",
        summary="Predicts an image's class, or flags it as belonging to none.",
        version=get_version(),
        docs_url=None,  # FastAPI's own pages load their scripts from other hosts.
        redoc_url=None,
        exception_handlers={RequestValidationError: _reject_invalid_query},
    )
    security = []  # This only describes the token in OpenAPI. The middleware checks it.
    if token is not None:
        validate_token(token)
        app.add_middleware(BearerTokenMiddleware, token=token)
        security = [Depends(HTTPBearer(auto_error=False))]
    app.state.deployment = Deployment(detector, false_alarm_rate)
    app.state.metrics = metrics = Metrics()
    request_quota, image_quota = Quota(limits.queued_requests), Quota(limits.queued_images)
    byte_quota = Quota(limits.queued_bytes)
    # These threads mostly wait for the predictor's own pool, which has a thread for each core.
    executor = ThreadPoolExecutor(limits.queued_requests, thread_name_prefix="pnps-request")

    async def score_upload(upload: Upload, *options: bool) -> list[Row]:
        with request_quota.reserve(1):
            async with upload.open_files() as files:
                with image_quota.reserve(len(files)):
                    deployment = app.state.deployment
                    future = executor.submit(deployment.score_files, files, *options)
                    results, rows = await asyncio.wrap_future(future)
        metrics.record_results(results)
        for result in results:
            deployment.drift_monitor.add_result(result)
        if all(row.error for row in rows):
            subject = "The file" if len(rows) == 1 else f"Each of the {len(rows)} files"
            detail = "" if len(rows) == 1 else f" The first is {rows[0].path}."
            raise RequestError(422, f"{subject} is unreadable: {rows[0].error}.{detail}")
        return rows

    @app.post(
        "/predict",
        operation_id="predict",
        dependencies=security,
        response_model=list[Row],
        response_model_exclude_unset=True,
        response_description="A Row for each file, in the order sent.",
        responses=describe_errors(limits),
        openapi_extra={"requestBody": describe_request_body(limits)},
    )
    async def predict(
        request: Request,
        return_anomaly_maps: Annotated[bool, Query(description="Adds anomaly_overlay.")] = False,
        return_reasons: Annotated[bool, Query(description="Adds reason.")] = False,
    ) -> list[Row] | Response:
        """Score one or many images."""
        upload = Upload(request, limits, byte_quota)
        start_time, status_code = time.perf_counter(), 500
        try:
            rows, status_code = await score_upload(upload, return_anomaly_maps, return_reasons), 200
            return rows
        except RequestError as error:
            status_code = error.status_code
            return ErrorResponse(error, has_unread_body=not upload.is_complete)
        finally:
            metrics.latency.labels(status_code).observe(time.perf_counter() - start_time)

    @app.get("/health", operation_id="health", response_description="The server's Health.")
    async def get_health() -> Health:
        """Respond at once, however full the queue is. No token is required."""
        deployment = app.state.deployment
        return Health(
            status="ok",
            classes=len(deployment.predictor.classes),
            false_alarm_rate=deployment.rate,
            guaranteed=deployment.is_guaranteed,
            queued_images=image_quota.used,
            detector_id=deployment.predictor.detector_id,
        )

    @app.get(
        "/metrics",
        operation_id="metrics",
        dependencies=security,
        response_class=Response,
        response_description="The metrics, in the Prometheus text format.",
    )
    async def get_metrics() -> Response:
        """Report the results, scores, latency, queue length and drift."""
        text = metrics.render_text(app.state.deployment, request_quota.used, image_quota.used)
        return Response(text, media_type=CONTENT_TYPE_PLAIN_0_0_4)

    docs_page = render_page("pnps.serve", "docs", api=app.openapi())

    @app.get("/", include_in_schema=False)
    async def get_index_page() -> HTMLResponse:
        return HTMLResponse(app.state.deployment.index_page)

    @app.get("/docs", include_in_schema=False)
    async def get_docs_page() -> HTMLResponse:
        return HTMLResponse(docs_page)

    return app


async def _reject_invalid_query(_request: Request, error: RequestValidationError) -> Response:
    detail = error.errors()[0]
    message = f"{detail['loc'][-1]}={detail['input']!r} is invalid: send true or false."
    return ErrorResponse(RequestError(422, message), has_unread_body=True)
