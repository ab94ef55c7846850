# Untested: this image has never been built. From the repository's root:
#
#   docker build -f examples/Dockerfile -t stretto .
#   docker run --rm -v stretto:/data stretto pull HuggingFaceTB/SmolLM2-135M-Instruct
#   docker run -v stretto:/data -p 127.0.0.1:8000:8000 -e STRETTO_API_KEY=secret \
#       --restart on-failure --stop-timeout 45 stretto
#
# Keep --stop-timeout above STRETTO_DRAIN_TIMEOUT, which is 30 s: Docker's own is 10 s.

FROM python:3.11-slim AS build
RUN apt-get update && apt-get install --yes --no-install-recommends g++ make
# For voices, give --build-arg EXTRAS=[speech]. That extra carries GPL code.
ARG EXTRAS=""
WORKDIR /source
COPY pyproject.toml CMakeLists.txt README.md LICENSE THIRD-PARTY-LICENSES ./
COPY csrc csrc
COPY src src
RUN python -m venv /opt/stretto && /opt/stretto/bin/pip install --no-cache-dir ".${EXTRAS}"

FROM python:3.11-slim
RUN useradd --uid 10001 --home-dir /data --create-home stretto
COPY --from=build /opt/stretto /opt/stretto
ENV PATH=/opt/stretto/bin:$PATH HF_HOME=/data STRETTO_HOST=0.0.0.0 STRETTO_PORT=8000
USER 10001
WORKDIR /data
VOLUME /data
EXPOSE 8000
HEALTHCHECK --start-period=5m CMD ["python", "-c", "import http.client, os, sys; c = http.client.HTTPConnection('127.0.0.1', int(os.environ['STRETTO_PORT'])); c.request('GET', '/health'); sys.exit(c.getresponse().status != 200)"]
# With no shell between, SIGTERM reaches the front, which drains and then stops its worker.
ENTRYPOINT ["stretto"]
CMD ["serve"]
