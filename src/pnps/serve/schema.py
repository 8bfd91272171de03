"""The requests and responses, as OpenAPI describes them."""

from typing import Any, Literal

from pydantic import BaseModel, Field

from pnps.serve.limits import Limits
from pnps.serve.uploads import FIELD_NAME


class Row(BaseModel):
    """One image's result, as pnps score writes it. An unreadable file has only path and error."""

    path: str | None = Field(description="The file's name, as it was sent.")
    label: str | None = Field(description="The nearest known class, also for a flagged image.")
    confidence: float | None = Field(description="The label's probability among the classes.")
    unknown: bool | None = Field(description="Whether the image belongs to none of the classes.")
    ood_score: float | None = Field(description="Higher means more likely out of distribution.")
    p_value: float | None = Field(
        description="The fraction of known images that score as high. Null if not guaranteed."
    )
    error: str | None = Field(description="Why the file is unreadable.")
    reason: str | None = Field(None, description="With return_reasons: an explanatory sentence.")
    anomaly_overlay: str | None = Field(
        None, description="With return_anomaly_maps: the image with its map, as a JPEG data URL."
    )


class Health(BaseModel):
    """The server's state."""

    status: Literal["ok"] = Field(description="The detector is loaded, and accepts requests.")
    classes: int = Field(description="The number of known classes.")
    false_alarm_rate: float = Field(description="The fraction of known images that may be flagged.")
    guaranteed: bool = Field(description="Whether the calibration set is enough for that rate.")
    queued_images: int = Field(description="The number of images waiting or being scored.")
    detector_id: str = Field(description="The content hash of the detector in use.")


class Problem(BaseModel):
    """Why a request was rejected."""

    detail: str = Field(description="The cause, then the fix.")


def describe_request_body(limits: Limits) -> dict[str, Any]:
    """Return the OpenAPI request body of /predict."""
    files = {
        "type": "array",
        "items": {"type": "string", "format": "binary"},
        "minItems": 1,
        "maxItems": limits.request_files,
        "description": "The images. Repeat the field for each one.",
    }
    schema = {"type": "object", "required": [FIELD_NAME], "properties": {FIELD_NAME: files}}
    return {"required": True, "content": {"multipart/form-data": {"schema": schema}}}


def describe_errors(limits: Limits) -> dict[int | str, dict[str, Any]]:
    """Return the OpenAPI error responses of /predict."""
    causes = {
        401: "The server has a bearer token, and the request lacks it.",
        408: f"The upload took over {limits.upload_seconds:g} seconds.",
        413: f"Over {limits.request_bytes / 2**20:g} MiB, or over {limits.request_files} files.",
        422: "No readable image, a field other than files, or an invalid query parameter.",
        503: "The queue is full, or the server is stopping. Retry after Retry-After seconds.",
    }
    return {status: {"model": Problem, "description": cause} for status, cause in causes.items()}
