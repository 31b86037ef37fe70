# From the root of the checkout: docker build -f deploy/Dockerfile -t bigface:local .
FROM python:3.11-slim

RUN --mount=type=bind,target=/src pip install --no-cache-dir /src
RUN groupadd --gid 10001 bigface && useradd --uid 10001 --gid 10001 --home-dir /tmp bigface \
    && install -d -o bigface -g bigface /srv/bigface/data /srv/bigface/scratch
COPY --chmod=644 deploy/job.toml deploy/*.onnx /srv/bigface/
# The containers have no route to Hugging Face, so the networks are downloaded now, unless they were in deploy/.
RUN python -m bigface.photos /srv/bigface
ENV BIGFACE_MODELS=/srv/bigface

# A number, so that Kubernetes can tell that it is not root.
USER 10001:10001
WORKDIR /tmp
CMD ["bigface", "run", "/srv/bigface/job.toml"]
