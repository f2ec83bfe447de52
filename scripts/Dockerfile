# From the top of the checkout:
#   docker build -f scripts/Dockerfile -t shardcached .
#   docker run -p 127.0.0.1:11211:11211 shardcached -m 1024
# Docker's default seccomp profile blocks io_uring, so the server runs on epoll there.
#
# `--build-context binary=DIRECTORY` takes the shardcached that lies there, and compiles nothing.

ARG BASE=docker.io/library/debian:bookworm-slim
ARG BUILDER=docker.io/library/rust:1.95-bookworm

FROM $BUILDER AS build
RUN apt-get update && apt-get install -y --no-install-recommends openssl python3
WORKDIR /src
COPY . .
RUN scripts/build-release

FROM scratch AS binary
COPY --from=build /src/target/pgo/shardcached /shardcached

FROM $BASE
# The user and its number are those of the official memcached image. Some charts probe with pgrep.
RUN (command -v pgrep || (apt-get update && apt-get install -y --no-install-recommends procps)) \
    && rm -rf /var/lib/apt/lists/* \
    && groupadd --gid 11211 memcache \
    && useradd --uid 11211 --gid memcache --no-create-home --shell /usr/sbin/nologin memcache \
    && ln -s shardcached /usr/local/bin/memcached
COPY --from=binary /shardcached /usr/local/bin/shardcached
COPY scripts/packaging/entrypoint /usr/local/bin/docker-entrypoint.sh
USER 11211:11211
EXPOSE 11211
ENTRYPOINT ["docker-entrypoint.sh"]
# Under this name, probes and hooks that look for a process called memcached find it.
CMD ["memcached"]
