# docker compose -f deploy/compose.yaml run --build --rm job
# BIGFACE_FOLDER holds photos/, and BIGFACE_TLS is from make-certificates.sh. User 10001 must own both.
name: bigface

x-common: &common
  build: {context: .., dockerfile: deploy/Dockerfile}
  user: "10001:10001"
  init: true
  read_only: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

# Spill files can be as large as the data, so none go to a tmpfs. The job and its workers exchange those in `scratch`.
# Each also has an anonymous volume at /tmp.
x-spill: &spill
  environment:
    DASK_TEMPORARY_DIRECTORY: /srv/bigface/scratch

services:
  # Even with no dashboard Dask serves HTTP pages, which TLS does not protect. So they are bound to loopback.
  scheduler:
    <<: *common
    command: >-
      dask scheduler --protocol tls --port 8786
      --tls-ca-file /tls/ca.pem --tls-cert /tls/cert.pem --tls-key /tls/key.pem
      --no-dashboard --dashboard-address 127.0.0.1:0
    restart: unless-stopped
    tmpfs: [/tmp]
    volumes:
      - ${BIGFACE_TLS:?name the folder of certificates}/scheduler:/tls:ro

  worker:
    <<: [*common, *spill]
    command: >-
      dask worker tls://scheduler:8786 --worker-port 8788 --nanny-port 8789
      --tls-ca-file /tls/ca.pem --tls-cert /tls/cert.pem --tls-key /tls/key.pem
      --no-dashboard --dashboard-address 127.0.0.1:0
    restart: unless-stopped
    depends_on: [scheduler]
    deploy:
      replicas: 2
      # Dask takes its threads and its memory limit from these.
      resources: {limits: {cpus: "2", memory: 4G}}
    volumes:
      - ${BIGFACE_TLS}/worker:/tls:ro
      - ${BIGFACE_FOLDER:?name the folder that holds photos/}:/srv/bigface/data
      - scratch:/srv/bigface/scratch
      - /tmp

  job:
    <<: [*common, *spill]
    command: >-
      bigface run /srv/bigface/job.toml --scheduler tls://scheduler:8786
      --tls /tls/ca.pem /tls/cert.pem /tls/key.pem
    restart: "no"
    depends_on: [worker]
    volumes:
      - ${BIGFACE_TLS}/client:/tls:ro
      - ${BIGFACE_FOLDER}:/srv/bigface/data
      - scratch:/srv/bigface/scratch
      - /tmp

volumes:
  scratch:

networks:
  default:
    internal: true # No way out. Remove this to reach S3.
