# Every image of pillion's. `build`, beside this file, fills the context and adds the ENTRYPOINT, which cannot take an argument.
FROM scratch
# The programs come first. Without BuildKit, Docker's cache would otherwise offer one architecture's layers to another.
COPY bin /usr/bin
COPY ca-certificates.crt /etc/ssl/certs/
COPY --chown=65532:65532 state /var/lib/pillion
ENV PATH=/usr/bin PILLION_HTTP=:9460 PILLION_STATE_DIR=/var/lib/pillion
ARG RUN_AS
USER $RUN_AS
HEALTHCHECK --interval=5s --timeout=5s --start-period=30s CMD ["pillion-health"]
