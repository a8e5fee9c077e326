# The server with one model, which starts offline. docs/deploy.md says how to build and run it.
FROM python:3.11-slim-bookworm AS build
RUN apt-get update && apt-get install --yes --no-install-recommends g++
RUN python -m venv /opt/amx/venv
ENV PATH=/opt/amx/venv/bin:$PATH TIKTOKEN_CACHE_DIR=/opt/amx/tiktoken
COPY . /src
RUN pip install --no-cache-dir '/src[serve]'
# Reads the token ids that some of OpenAI's clients send in place of texts.
RUN python -c "import tiktoken; tiktoken.get_encoding('cl100k_base')"

FROM build AS export
ARG MODEL=sentence-transformers/all-MiniLM-L6-v2
ARG EXPORT_OPTIONS=
RUN --mount=type=secret,id=hf_token HF_TOKEN_PATH=/run/secrets/hf_token \
    ort-amx export "$MODEL" --output /opt/model $EXPORT_OPTIONS

FROM python:3.11-slim-bookworm
COPY --from=build /opt/amx /opt/amx
COPY --from=export /opt/model /opt/model
ENV PATH=/opt/amx/venv/bin:$PATH TIKTOKEN_CACHE_DIR=/opt/amx/tiktoken HF_HUB_OFFLINE=1
USER 65534:65534
EXPOSE 8000
HEALTHCHECK --start-period=2m CMD ["python", "-c", \
    "from urllib.request import *; build_opener(ProxyHandler({})).open('http://127.0.0.1:8000/health')"]
ENTRYPOINT ["ort-amx", "serve", "--host", "0.0.0.0", "/opt/model"]
