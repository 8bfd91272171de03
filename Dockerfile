# Serves /model/detector.onnx. docs/guides/export.md shows how to build and run it.
FROM python:3.14-slim AS build
WORKDIR /build
COPY LICENSE ./
COPY runtime runtime
COPY src src
RUN python -m venv /opt/pnps && /opt/pnps/bin/pip install --no-cache-dir ./runtime

FROM python:3.14-slim
COPY --from=build /opt/pnps /opt/pnps
ENV PATH=/opt/pnps/bin:$PATH
USER 10001:10001
EXPOSE 8000
HEALTHCHECK CMD ["python", "-c", "import urllib.request as r; r.urlopen('http://127.0.0.1:8000/health')"]
ENTRYPOINT ["pnps", "serve", "/model/detector.onnx", "--host", "0.0.0.0"]
