# One image for every role. From the repository's root: docker build -f deploy/Dockerfile -t sublet .
FROM python:3.13-slim-trixie AS build
# Besides s3, with commas, as in --build-arg EXTRAS=kube,cuda12
ARG EXTRAS=""
COPY . /src
RUN python -m venv /opt/sublet \
    && /opt/sublet/bin/pip install --no-cache-dir --constraint /src/constraints.txt "/src[s3${EXTRAS:+,$EXTRAS}]"

FROM python:3.13-slim-trixie
RUN apt-get update \
    && apt-get install --yes --no-install-recommends bubblewrap jq nats-server \
    && rm -rf /var/lib/apt/lists/*
# A new volume takes its owner from the folder that it is mounted on.
RUN groupadd --gid 10001 sublet \
    && useradd --uid 10001 --gid 10001 --create-home sublet \
    && useradd --uid 10002 --user-group sublet-guest \
    && install -d -o sublet -g sublet -m 0700 /fleet /var/lib/sublet \
    && install -d -o sublet -g sublet -m 0755 /run/sublet
COPY --from=build /opt/sublet /opt/sublet
ENV PATH=/opt/sublet/bin:$PATH SUBLET_NO_FETCH=1
USER 10001:10001
# A job starts in its submitter's folder, so this must be one that every guest can enter.
WORKDIR /
CMD ["sublet", "--help"]
