# From the top of the repository: docker build -f deploy/Dockerfile -t instar .
# Any image will do as BASE that has python3 from 3.11 on, with venv.
ARG BASE=python:3.13-slim

FROM $BASE AS build
ARG EXTRAS=cluster,notify,top
COPY pyproject.toml requirements-dev.txt README.md LICENSE /source/
COPY protocol /source/protocol
COPY supervisor /source/supervisor
# The constraints give the libraries the versions that the tests ran with.
RUN python3 -m venv /opt/instar \
    && /opt/instar/bin/pip install --no-cache-dir --constraint /source/requirements-dev.txt \
        "/source${EXTRAS:+[$EXTRAS]}"

FROM $BASE
COPY --from=build /opt/instar /opt/instar
ENV PATH=/opt/instar/bin:$PATH
VOLUME /var/lib/instar
HEALTHCHECK CMD ["instar", "status"]
# As PID 1, instard reaps orphans, and ends the jobs gracefully on SIGTERM.
ENTRYPOINT ["instard"]
