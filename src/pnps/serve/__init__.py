"""An HTTP server for a `Predictor`. No torch is imported."""

from pnps.errors import require_extra

require_extra("serve", "The server", "fastapi", "prometheus_client", "python_multipart", "uvicorn")

from pnps.serve.app import create_app  # noqa: E402
from pnps.serve.limits import Limits  # noqa: E402
from pnps.serve.server import serve  # noqa: E402

__all__ = ["Limits", "create_app", "serve"]
