# This image has not been built: the project is tested on machines with no Docker engine.
#
#   docker build -t paceline .
#   docker run --gpus all --shm-size 1g -p 127.0.0.1:8000:8000 -v paceline-cache:/home/paceline/.cache \
#       paceline HuggingFaceTB/SmolLM2-135M-Instruct
#
# Leave out --gpus to serve on the CPU. The volume keeps models and compiled kernels. Before you
# publish the port beyond 127.0.0.1, add -e PACELINE_API_KEY=...

FROM python:3.12-slim

# The compiler builds the CPU kernels now, and Triton's launchers when the server starts.
RUN apt-get update \
    && apt-get install -y --no-install-recommends gcc libc6-dev \
    && rm -rf /var/lib/apt/lists/*

# A layer of its own, since it is gigabytes and the source changes more often.
ARG TORCH=torch==2.13.0
RUN pip install --no-cache-dir "$TORCH"

COPY . /tmp/paceline
RUN pip install --no-cache-dir "$TORCH" "/tmp/paceline[video]" && rm -r /tmp/paceline

RUN useradd --create-home paceline && install -d -o paceline /home/paceline/.cache
USER paceline
WORKDIR /home/paceline

EXPOSE 8000
ENTRYPOINT ["paceline", "serve", "--host", "0.0.0.0"]
CMD ["HuggingFaceTB/SmolLM2-135M-Instruct"]
