# From the top of the repository: docker build -f deploy/Dockerfile -t instar .
FROM python:3.13-slim AS build
COPY pyproject.toml README.md LICENSE /source/
COPY protocol /source/protocol
COPY supervisor /source/supervisor
RUN python -m venv /opt/instar && /opt/instar/bin/pip install --no-cache-dir /source

FROM python:3.13-slim
COPY --from=build /opt/instar /opt/instar
ENV PATH=/opt/instar/bin:$PATH
VOLUME /var/lib/instar
HEALTHCHECK CMD ["instar", "status"]
# As PID 1, instard reaps orphans, and ends the jobs gracefully on SIGTERM.
ENTRYPOINT ["instard"]
