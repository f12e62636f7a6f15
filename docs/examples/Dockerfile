# The shop example, with its tools baked in. From the repository's root:
#   docker build -f docs/examples/Dockerfile -t shop .
FROM python:3.12-slim-bookworm

COPY packages /src
RUN pip install --no-cache-dir /src/rivers-integration-kit "/src/rivers-sling[binary,duckdb]" "/src/rivers-dbt[duckdb]" "rivers[duckdb,pyarrow]"

RUN useradd --create-home rivers
COPY --chown=rivers docs/examples/shop /app
USER rivers
WORKDIR /app
ENV PYTHONPATH=/app

# Fail the build if a tool is missing. Importing the pipeline parses the dbt project, so that no pod has to.
RUN rivers-integrations doctor && python -c "import shop"

ENTRYPOINT ["rivers"]
