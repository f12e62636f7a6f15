# The manual as a site. `nox -s docs` builds it.
site_name: rivers integrations
site_dir: dist/site
use_directory_urls: false # so that it also opens from a folder
exclude_docs: |
  tests/
  __pycache__/
theme:
  name: material
  font: false # else each reader's browser would ask a third party for it
  features: [content.code.copy, navigation.sections, navigation.footer]
markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: {permalink: true}
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          # It reads the source, so the tools need not be installed.
          paths:
            - packages/rivers-integration-kit/src
            - packages/rivers-sling/src
            - packages/rivers-dbt/src
            - packages/rivers-dlt/src
            - packages/rivers-airbyte/src
            - packages/rivers-onetl/src
          options:
            filters: ["!^_", "!^model_(config|post_init)$", "!^settings_customise_sources$"]
            inherited_members: true
            separate_signature: true
            show_signature_annotations: true
            show_bases: false
            show_root_toc_entry: false
            show_source: false
nav:
  - index.md
  - tutorial.md
  - Plugins: [sling.md, dbt.md, dlt.md, airbyte.md, onetl.md]
  - Tasks:
      - schedules.md
      - partitions.md
      - dev-and-prod.md
      - slim-ci.md
      - dbt-reuse.md
      - dbt-engines.md
      - dbt-adapters.md
      - dbt-yaml.md
      - testing.md
      - deploying.md
      - on-call.md
      - dbt-lineage.md
      - troubleshooting.md
      - switching.md
      - writing-a-plugin.md
  - Background: [promises.md, performance.md, dbt-speed.md, architecture.md, glossary.md]
  - Reference:
      - reference/index.md
      - reference/sling.md
      - reference/dbt.md
      - reference/dlt.md
      - reference/airbyte.md
      - reference/onetl.md
      - reference/kit.md
